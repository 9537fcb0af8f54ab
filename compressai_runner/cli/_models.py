"""The options of the commands that open a model."""

import argparse
import os
from pathlib import Path

from compressai_runner.config.importing import import_object, search_in
from compressai_runner.support.startup import TORCH_VARIABLES


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number from 1 up, not '{text}'")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser, *, pads: bool, runs: bool) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="the architecture of a bare checkpoint, or your own module.Class or file.py:Class",
    )
    add_import_argument(parser)
    if pads:
        parser.add_argument(
            "--pad-multiple", type=positive, metavar="N", help="default: the run's, or else 64"
        )
    if runs:
        parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:N")


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or file that registers your models, metrics or codecs; can be repeated",
    )


def import_user_code(arguments: argparse.Namespace) -> None:
    os.environ.update(TORCH_VARIABLES | os.environ)
    for module in arguments.imports:
        search_in(Path.cwd())
        import_object(module, "--import")
