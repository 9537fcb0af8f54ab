"""Compress an image with a bundle."""

import argparse

from compressai_runner.cli._models import add_model_arguments, import_user_code, positive
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=typed_path, metavar="BUNDLE", help="from `export`")
    parser.add_argument("image", type=typed_path, metavar="IMAGE")
    parser.add_argument("file", type=typed_path, metavar="FILE", help="the file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE, whatever it holds")
    rate = parser.add_mutually_exclusive_group()
    rate.add_argument(
        "--level",
        type=float,
        metavar="N",
        help="such as 3 or 3.5, with a variable-rate bundle",
    )
    rate.add_argument(
        "--max-bytes", type=positive, metavar="N", help="or the highest level whose file fits"
    )
    add_model_arguments(parser, pads=False, runs=True)


def run(arguments: argparse.Namespace) -> None:
    import_user_code(arguments)
    from compressai_runner.codecs.learned.files import encode_file

    paths = arguments.bundle, arguments.image, arguments.file
    rate = arguments.level, arguments.max_bytes
    size, stream = encode_file(*paths, arguments.model, arguments.device, arguments.force, *rate)
    bpp = 8 * size / (stream.width * stream.height)
    level = "" if stream.level is None else f", level {stream.level}"
    print(f"{arguments.file}: {size:,} bytes, {bpp:.4f} bpp{level}")
