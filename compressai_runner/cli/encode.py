"""Compress images or clips with a bundle, to files that decode on other machines too."""

import argparse

from compressai_runner.cli._options import (
    SEARCH_FLAGS,
    VIDEO_FLAGS,
    add_shared,
    after_imports,
    positive,
)
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=typed_path, metavar="BUNDLE", help="from `export`")
    add("image", type=typed_path, nargs="+", metavar="IMAGE", help="images, clips or folders")
    add("file", metavar="OUT", help="the file to write, or a folder for NAME.bin of each")
    add_shared(parser, "--force")
    rate = parser.add_mutually_exclusive_group()
    level = "such as 3 or 3.5, with a variable-rate bundle"
    rate.add_argument("--level", type=float, metavar="N", help=level)
    fitting = "or the highest level whose file fits; with --search, any bundle takes it"
    rate.add_argument("--max-bytes", type=positive, metavar="N", help=fitting)
    add_shared(parser, "--model", "--import", "--device", "--run-code", "--coder", *SEARCH_FLAGS)
    video = parser.add_argument_group("video", "The bundle's settings come before these defaults.")
    add_shared(video, *VIDEO_FLAGS)


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    from compressai_runner.codecs.learned.files import encode_files

    keys = (flag.removeprefix("--").replace("-", "_") for flag in VIDEO_FLAGS)
    video = {key: options.pop(key) for key in keys}
    encode_files(inputs=options.pop("image"), out=options.pop("file"), video=video, **options)
