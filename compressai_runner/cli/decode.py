"""Restore images or clips from files that `encode` wrote."""

import argparse

from compressai_runner.cli._options import add_shared, after_imports
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=typed_path, metavar="BUNDLE", help="the one that encoded FILE")
    add("file", type=typed_path, nargs="+", metavar="FILE", help="coded files, or folders of .bin")
    out = "a PNG, PPM, BMP, TIFF, .y4m or .yuv to write, or a folder for NAME.png or NAME.y4m"
    add("image", metavar="OUT", help=out)
    add_shared(parser, "--force")
    add_shared(parser, "--model", "--import", "--device", "--run-code")


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    from compressai_runner.codecs.learned.files import decode_files

    decode_files(inputs=options.pop("file"), out=options.pop("image"), **options)
