"""Restore the image from a file that `encode` wrote."""

import argparse

from compressai_runner.cli._options import add_shared, after_imports
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=typed_path, metavar="BUNDLE", help="the one that encoded FILE")
    add("file", type=typed_path, metavar="FILE")
    add("image", type=typed_path, metavar="IMAGE", help="a PNG, PPM, BMP or TIFF to write")
    add("--force", action="store_true", help="replace IMAGE, whatever it holds")
    add_shared(parser, "--model", "--import", "--device", "--run-code")


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    from compressai_runner.codecs.learned.files import decode_file

    _, height, width = decode_file(**options).shape
    print(f"{arguments.image}: {width}x{height}")
