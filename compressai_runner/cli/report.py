"""Turn results or runs into a page, with figures and tables for a paper."""

import argparse
from typing import Any

import compressai_runner
from compressai_runner.cli._options import add_shared, after_imports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    results = "result files, tables, runs, published curves such as elic, or codecs such as hevc"
    results += "; Ours=FILE or Ours=FOLDER names a curve"
    parser.add_argument("results", metavar="RESULT", nargs="+", help=results)
    anchor = (
        "what to compare with, such as vtm or hevc; may be repeated (default: the first result)"
    )
    parser.add_argument("--anchor", action="append", help=anchor)
    parser.add_argument("--out", required=True, metavar="FOLDER", help="new, empty, or a report")
    baseline = "the variant that the ablation table compares with (default: the first)"
    parser.add_argument("--baseline", metavar="CURVE", help=baseline)
    add_shared(parser, "--method", "--columns", "--rising-part", "--across-protocols")
    crops = "leave out the zoomed crops, for which images are coded again"
    parser.add_argument("--no-crops", dest="crops", action="store_false", help=crops)
    code = "for the crops, run the code that the runs and results name, such as your own model"
    parser.add_argument("--run-code", action="store_true", help=code)
    add_shared(parser, "--import", "--force")
    add: Any = parser.add_argument_group("charts").add_argument
    add("--rate-range", type=_range, metavar="LOW:HIGH", help="the rates to show, as in 0.1:1")
    quality = "the same for the first metric or another, as in ms-ssim=12:20; can be repeated"
    add("--quality-range", type=_of_metric, action="append", metavar="LOW:HIGH", help=quality)
    add("--inset", type=_range, metavar="LOW:HIGH", help="rates to enlarge inside each PDF")


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    options["quality_range"] = dict(options["quality_range"] or ())
    page = compressai_runner.report(**options)
    print(f"Open {page}. For a paper, see figures/ and tables/ beside it.")


def _range(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(":" if ":" in text else ","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"give two numbers, as in 0.1:1, not '{text}'") from None
    return low, high


def _of_metric(text: str) -> tuple[str, tuple[float, float]]:
    metric, _, numbers = text.rpartition("=")
    return metric, _range(numbers)
