"""Train a grid of runs and report their curves. The same command again finishes the study."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a YAML file with `sweep`, or a preset")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="as in 'sweep.task.lmbda=[0.0035,0.013]'"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="try a few small steps, in a folder of their own"
    )


def run(arguments: argparse.Namespace) -> None:
    from compressai_runner.study.sweep import run_sweep

    run_sweep(arguments.config, arguments.overrides, arguments.dry_run or None)
