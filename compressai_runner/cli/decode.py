"""Restore the image from a file that `encode` wrote."""

import argparse

from compressai_runner.cli._models import add_model_arguments, import_user_code
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundle", type=typed_path, metavar="BUNDLE", help="the one that encoded FILE"
    )
    parser.add_argument("file", type=typed_path, metavar="FILE")
    parser.add_argument(
        "image", type=typed_path, metavar="IMAGE", help="a PNG, PPM, BMP or TIFF to write"
    )
    parser.add_argument("--force", action="store_true", help="replace IMAGE, whatever it holds")
    add_model_arguments(parser, pads=False, runs=True)


def run(arguments: argparse.Namespace) -> None:
    import_user_code(arguments)
    from compressai_runner.codecs.learned.files import decode_file

    paths = arguments.bundle, arguments.file, arguments.image
    _, height, width = decode_file(*paths, arguments.model, arguments.device, arguments.force).shape
    print(f"{arguments.image}: {width}x{height}")
