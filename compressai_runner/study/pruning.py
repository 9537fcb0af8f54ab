"""Ends a trial that cannot win, from inside its own process, and notes why a trial has ended."""

import math
from collections.abc import Sequence
from typing import Any

from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.search_record import Curve, SearchRecord, read_search
from compressai_runner.support.console import say
from compressai_runner.support.errors import Diverged

#: No trial is pruned before this share of its epochs.
GRACE = 1 / 2
#: A trial may yet gain this many times as much as any finished one did. With less, the winner is
#: sometimes lost in tools/tuning_benchmark.py.
OPTIMISM = 2.0


class Pruned(SystemExit):
    """Leaves a trial's run, which then counts as interrupted and not as finished."""


def curve_of(folder: RunFolder, search: SearchRecord) -> Curve:
    """Read a trial's curve from its metrics."""
    loader, _, name = search.metric.partition(".")
    curve: Curve = {}
    best, rate = math.inf, 0.0
    for row in folder.logged_rows():
        rate = row.get("lr") or rate
        if (row["per"], row["loader"]) == ("epoch", loader) and row.get(name) is not None:
            best = min(best, -row[name] if search.mode == "max" else row[name])
            curve[str(row["epoch"])] = best, rate
    return curve


def is_hopeless(curve: Curve, finished: Sequence[Curve]) -> bool:
    """Return whether a trial would lose even if it gained far more from here than others did.

    A high learning rate looks poor until the schedule lowers it, and then gains most. So only the
    finished trials whose rate was at least as high tell what a trial may yet gain.
    """
    if not curve:
        return False
    epoch, (value, rate) = list(curve.items())[-1]
    best, gains = math.inf, []
    for other in finished:
        last, (end, _) = list(other.items())[-1]
        best = min(best, end)
        if epoch in other and GRACE <= int(epoch) / int(last) < 1 and other[epoch][1] >= rate:
            gains.append(other[epoch][0] - end)
    return bool(gains) and value - OPTIMISM * max(gains) > best


class Judge:
    """The callback that a search adds to its trials. It notes their `verdict` in run.json."""

    adds_metrics = False

    def on_epoch_start(self, runner: Any) -> None:  # by when the last epoch has been saved
        folder, is_pruned = runner.folder, False
        search = read_search(folder.path.parent) if folder else None
        if search and is_hopeless(curve_of(folder, search), search.finished):
            is_pruned = True
            folder.note(verdict="pruned")
            say(f"Pruned at step {runner.step}: it is too far behind in {search.metric}.")
        if runner.engine.any_rank(is_pruned):  # only the first has the folder
            raise Pruned

    def on_exception(self, runner: Any) -> None:
        if isinstance(runner.exception, Diverged) and runner.folder:
            runner.folder.note(verdict="diverged")
