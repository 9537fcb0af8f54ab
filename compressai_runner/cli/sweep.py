"""Train a grid of runs and report their curves. The same command again finishes the study."""

import argparse

import compressai_runner
from compressai_runner.cli._options import add_shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file with `sweep`, or a preset")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="as in 'sweep.task.lmbda=[0.0035,0.013]'"
    )
    add_shared(parser, "--dry-run")


def run(arguments: argparse.Namespace) -> None:
    compressai_runner.run_sweep(**vars(arguments))
