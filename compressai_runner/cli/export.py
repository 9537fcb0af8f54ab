"""Write a run's codec as a bundle, which others can open safely."""

import argparse

from compressai_runner.cli._models import add_model_arguments, import_user_code
from compressai_runner.support.files import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN", help="a run folder (its last.pt), a checkpoint or zoo:NAME:QUALITY"
    )
    parser.add_argument("--out", required=True, type=typed_path, metavar="BUNDLE")
    add_model_arguments(parser, pads=True, runs=False)


def run(arguments: argparse.Namespace) -> None:
    import_user_code(arguments)
    from compressai_runner.codecs.sources import export

    out = export(
        arguments.source, arguments.out, model=arguments.model, pad_multiple=arguments.pad_multiple
    )
    print(f"{out}: {out.stat().st_size / 1e6:.2f} MB")
