"""List the runs: status, step, best metric, and the keys in which they differ."""

import argparse
import dataclasses

from compressai_runner.cli._options import add_shared
from compressai_runner.config.difference import label
from compressai_runner.store.runs import RunSummary, list_runs
from compressai_runner.support.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(arguments: argparse.Namespace) -> None:
    runs = list_runs(arguments.root)
    if arguments.json:
        print(to_json([dataclasses.asdict(r) | {"path": str(r.path)} for r in runs], indent=1))
    elif not runs:
        print(f"There are no runs in {arguments.root}.")
    else:
        rows = [("run", "status", "step", "best", "differs in"), *map(_cells, runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cells(run: RunSummary) -> tuple[str, ...]:
    best = "-"
    if run.best and run.best["value"] is not None:
        best = f"{run.best['metric']} {run.best['value']:.5g} at {run.best['step']}"
    name = f"{run.name} ({run.label})" if run.label else run.name
    return name, run.status, str(run.step), best, label(run.differences)
