"""Search for the best values of some keys. The same command again finishes the search."""

import argparse

import compressai_runner
from compressai_runner.cli._options import add_shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file with `tune`, or a preset")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in tune.trials=30")
    add_shared(parser, "--dry-run")


def run(arguments: argparse.Namespace) -> None:
    compressai_runner.run_tuning(**vars(arguments))
