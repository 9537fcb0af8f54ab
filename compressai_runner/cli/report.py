"""Turn results or runs into a page, with figures and tables for a paper."""

import argparse

import compressai_runner
from compressai_runner.cli._options import add_shared, after_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    results = "result files, run folders, folders of runs, or published curves such as elic"
    parser.add_argument("results", metavar="RESULT", nargs="+", help=results)
    anchor = "what to compare with, such as vtm; may be repeated (default: the first result)"
    parser.add_argument("--anchor", action="append", help=anchor)
    parser.add_argument("--out", required=True, metavar="FOLDER", help="new, empty, or a report")
    add_shared(parser, "--method")
    crops = "leave out the zoomed crops, for which images are coded again"
    parser.add_argument("--no-crops", dest="crops", action="store_false", help=crops)
    code = "for the crops, run the code that the runs and results name, such as your own model"
    parser.add_argument("--run-code", action="store_true", help=code)
    add_shared(parser, "--import")


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    page = compressai_runner.report(**options)
    print(f"Open {page}. For a paper, see figures/ and tables/ beside it.")
