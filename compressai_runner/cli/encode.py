"""Compress an image with a bundle."""

import argparse

from compressai_runner.cli._options import add_shared, after_imports, positive
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=typed_path, metavar="BUNDLE", help="from `export`")
    parser.add_argument("image", type=typed_path, metavar="IMAGE")
    parser.add_argument("file", type=typed_path, metavar="FILE", help="the file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE, whatever it holds")
    rate = parser.add_mutually_exclusive_group()
    level = "such as 3 or 3.5, with a variable-rate bundle"
    rate.add_argument("--level", type=float, metavar="N", help=level)
    fitting = "or the highest level whose file fits"
    rate.add_argument("--max-bytes", type=positive, metavar="N", help=fitting)
    add_shared(parser, "--model", "--import", "--device", "--run-code")


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    from compressai_runner.codecs.learned.files import encode_file

    size, stream = encode_file(**options)
    bpp = 8 * size / (stream.width * stream.height)
    level = "" if stream.level is None else f", level {stream.level}"
    print(f"{arguments.file}: {size:,} bytes, {bpp:.4f} bpp{level}")
