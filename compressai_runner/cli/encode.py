"""Compress an image with a bundle."""

import argparse

from compressai_runner.cli._models import add_model_arguments, import_user_code, path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=path, metavar="BUNDLE", help="from `export`")
    parser.add_argument("image", type=path, metavar="IMAGE")
    parser.add_argument("file", type=path, metavar="FILE", help="the file to write")
    parser.add_argument("--force", action="store_true", help="replace FILE, whatever it holds")
    add_model_arguments(parser, pads=False, runs=True)


def run(arguments: argparse.Namespace) -> None:
    import_user_code(arguments)
    from compressai_runner.codecs.files import encode_file

    paths = arguments.bundle, arguments.image, arguments.file
    size, pixels = encode_file(*paths, arguments.model, arguments.device, arguments.force)
    _, height, width = pixels.shape
    print(f"{arguments.file}: {size:,} bytes, {8 * size / (width * height):.4f} bpp")
