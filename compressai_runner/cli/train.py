"""Train a codec from a config. The same command again resumes the run."""

import argparse
import os
import sys

from compressai_runner.cli._options import add_shared
from compressai_runner.config.loading import load_config
from compressai_runner.config.merging import preset_names
from compressai_runner.config.recording import recorded_yaml
from compressai_runner.support.startup import TORCH_VARIABLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, help="a YAML file (also CompressAI-Trainer's), or a preset"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in task.lmbda=0.025")
    add_shared(parser, "--dry-run")
    parser.add_argument(
        "--print-config", action="store_true", help="print the resolved config, and do no more"
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n  ".join(["presets:", *preset_names()])


def run(arguments: argparse.Namespace) -> None:
    config = load_config(arguments.config, arguments.overrides, arguments.dry_run)
    if arguments.print_config:
        text = recorded_yaml(config.data, config.references)
        sys.stdout.buffer.write(text.encode())  # a config is UTF-8 in any locale
        return
    os.environ.update(TORCH_VARIABLES | os.environ)
    from compressai_runner.experiment import run_config

    runner = run_config(config)
    if runner.engine.is_main_process:
        from compressai_runner.cli._summary import print_summary

        print_summary(config)
