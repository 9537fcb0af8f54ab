"""Measures `tune` against a grid of 27 points on three keys, and whether pruning keeps the winner.

    python tools/tuning_benchmark.py --out FOLDER [--searches 4] [--seed 1]

A narrow hyperprior trains on the sample photos, from the linear start and from random weights. Each
search has the grid's ranges, and counts only the trials that it has finished within a third of the
grid's steps. Pruning is judged by replaying the grid's own curves in random orders. All runs train
in this process, and are kept in --out. It takes about a quarter of an hour on one core.
"""

import argparse
import contextlib
import csv
import io
import random
import statistics
from pathlib import Path
from unittest import mock

import yaml

from compressai_runner import list_runs, run_sweep, run_tuning
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.search_record import Curve, SearchRecord
from compressai_runner.study import local, scheduling, worker
from compressai_runner.study.pruning import GRACE, curve_of, is_hopeless

STEPS, EPOCHS, ORDERS = 300, 6, 1000
GRID = {
    "optimizers.net.lr": [1e-3, 4e-3, 1.6e-2],
    "optimizers.net.clip": [0.1, 1.0, 10.0],
    "schedulers.net.decay": [0.1, 0.5, 0.9],
}
SPACE = {
    key: {"low": values[0], "high": values[-1], "log": not key.endswith("decay")}
    for key, values in GRID.items()
}
STARTS = {"linear": {"transforms": "klt"}, "random": None}
CONFIG = {
    "base": "quickstart",
    "steps": STEPS,
    "steps_per_epoch": STEPS // EPOCHS,
    "model": {"N": 16, "M": 24},
    "task": {"lmbda": 0.01},
    "loaders": {"train": {"crop": 64, "batch_size": 4}, "valid": {"crop": 256}, "infer": None},
    "optimizers": {"net": {"lr": 1e-3}},  # the default, at which each search begins
    "engine": {"device": "cpu", "compile": False},
    "loggers": dict.fromkeys(["aim", "tensorboard", "csv"]),
    "callbacks": dict.fromkeys(["pictures", "rd_plot", "provenance", "model_summary"]),
    "study": {"jobs": 1},
}


def in_this_process(launcher, member, config) -> None:
    member.log.parent.mkdir(exist_ok=True)
    with member.log.open("a") as log, contextlib.redirect_stderr(log):
        launcher._codes[member] = worker.work(config, member.code)


def run(command, folder: Path, **settings) -> None:
    """Run a sweep or a search in this folder, without a word."""
    file = folder.with_suffix(".yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(
        yaml.safe_dump(CONFIG | settings | {"root": str(folder.parent), "name": folder.name})
    )
    with (
        mock.patch.object(local.LocalLauncher, "start", in_this_process),
        mock.patch.object(scheduling, "_PAUSE_SECONDS", 0),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        command(file)


def final(curve: Curve) -> float:
    return list(curve.values())[-1][0]


def below_median(curve: Curve, finished: list[Curve]) -> bool:
    """The usual rule, as in Optuna's MedianPruner, with the same first epochs spared."""
    epoch, (value, _) = list(curve.items())[-1]
    is_due = finished and GRACE <= int(epoch) / EPOCHS < 1
    return bool(is_due) and value > statistics.median(each[epoch][0] for each in finished)


def replay(curves: list[Curve], rule, count: int) -> str:
    """Prune `count` of the curves in random orders, and say what that keeps and saves."""
    kept, epochs, regrets = 0, 0, []
    for seed in range(ORDERS):
        order, finished = random.Random(seed).sample(curves, count), []
        for curve in order:
            so_far = (dict(list(curve.items())[:n]) for n in range(1, EPOCHS))
            reached = next((len(each) for each in so_far if rule(each, finished)), EPOCHS)
            epochs += reached
            if reached == EPOCHS:
                finished.append(curve)
        regrets.append(min(map(final, finished)) / min(map(final, order)) - 1)
        kept += regrets[-1] == 0
    saved = 1 - epochs / (ORDERS * count * EPOCHS)
    return (
        f"keeps the winner in {kept / ORDERS:.1%}, at worst {max(regrets):+.2%}, saves {saved:.0%}"
    )


def searched(folder: Path, budget: int) -> tuple[float, int]:
    """Return a search's best loss within the steps of the budget, and its trials within them."""
    with (folder / "trials.csv").open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["trial"]))
    losses, steps, count = [], 0, 0
    for row in rows:
        steps += int(row["steps"])
        if steps <= budget:
            count += 1
            if row["state"] == "finished":
                losses.append(float(row["valid.loss"]))
    return min(losses), count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--searches", type=int, default=4)
    parser.add_argument("--seed", type=int, default=1, help="that of the training")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    options = parser.parse_args()
    for start in options.starts:
        root, own = options.out / f"{start}-{options.seed}", {"init": STARTS[start]}
        own["seed"] = options.seed
        run(run_sweep, root / "grid", sweep=GRID, **own)
        record = SearchRecord("valid.loss", "min", "")
        curves = [curve_of(RunFolder(each.path), record) for each in list_runs(root / "grid")]
        losses = sorted(map(final, curves))
        print(f"{start} start: the grid's best losses are", *(f"{n:.4f}" for n in losses[:5]))
        print(f"  its median is {statistics.median(losses):.4f}", flush=True)
        for count in (9, 27):
            print(f"  of {count}, our pruning {replay(curves, is_hopeless, count)}")
            print(f"  of {count}, the median's {replay(curves, below_median, count)}")
        budget = len(curves) * STEPS // 3
        for seed in range(options.searches):
            folder = root / f"search-{seed}"
            for trials in range(9, len(curves)):  # pruning may leave steps for more of them
                run(
                    run_tuning, folder, tune={"space": SPACE, "trials": trials, "seed": seed}, **own
                )
                used = sum(each.step for each in list_runs(folder))
                if used + STEPS > budget:
                    break
            best, count = searched(folder, budget)
            print(f"  search {seed}: {best / losses[0] - 1:+.2%}, from {count} trials", flush=True)


if __name__ == "__main__":
    main()
