"""Turn results or runs into a page, with figures and tables for a paper."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    results = "result files, run folders, folders of runs, or published curves such as elic"
    parser.add_argument("results", metavar="RESULT", nargs="+", help=results)
    anchor = "what to compare with, such as vtm; may be repeated (default: the first result)"
    parser.add_argument("--anchor", action="append", help=anchor)
    parser.add_argument("--out", required=True, metavar="FOLDER", help="new, empty, or a report")
    parser.add_argument("--method", default="pchip", help="pchip (default), akima or cubic")
    crops = "leave out the zoomed crops, for which images are coded again"
    parser.add_argument("--no-crops", dest="crops", action="store_false", help=crops)


def run(arguments: argparse.Namespace) -> None:
    from compressai_runner.reports.report import report

    page = report(
        arguments.results, arguments.anchor, arguments.out, arguments.method, arguments.crops
    )
    print(f"Open {page}. The PDFs are in {page.parent / 'figures'}, the tables beside them.")
