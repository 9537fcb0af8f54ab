"""Try this machine: each speed-up, a stop and resume, and a coded round trip."""

import argparse

from compressai_runner.doctor.report import as_text
from compressai_runner.doctor.supervisor import diagnose
from compressai_runner.support.errors import RunError
from compressai_runner.support.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", help="use this run's model and batch, and estimate its hours and memory"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in engine.device=cpu")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> None:
    report = diagnose(arguments.config, arguments.overrides)
    print(to_json(report, indent=1) if arguments.json else as_text(report))
    if report["problems"]:
        raise RunError(report["problems"][0])
