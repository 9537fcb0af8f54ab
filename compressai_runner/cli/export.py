"""Write a run's codec as a bundle, which others can open safely."""

import argparse

import compressai_runner
from compressai_runner.cli._options import SOURCE_FLAGS, add_shared, after_imports
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN", help="a run folder (its last.pt), a checkpoint or zoo:NAME:QUALITY"
    )
    out = "a torch file, or one without a pickle if it ends in .safetensors"
    parser.add_argument("--out", required=True, type=typed_path, metavar="BUNDLE", help=out)
    code = "add your model's source files, which its reader runs with --run-code"
    parser.add_argument("--with-code", action="store_true", help=code)
    add_shared(parser, *SOURCE_FLAGS, "--force")


def run(arguments: argparse.Namespace) -> None:
    options = after_imports(arguments)
    out = compressai_runner.export(**options)
    print(f"{out}: {out.stat().st_size / 1e6:.2f} MB")
