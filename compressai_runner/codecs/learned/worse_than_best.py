"""Warns when a run's `last.pt` scored far worse than its `best.pt`, as after a divergence."""

import math
import shlex
from pathlib import Path
from typing import Any

from compressai_runner.curves.measures import Measure, comparable
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import warn

#: "Far worse" is twice the error, which is this many decibels.
_DECIBELS = 3.0


def warn_if_far_worse(path: Path, checkpoint: dict[str, Any]) -> None:
    """Compare the last score in a run's `last.pt` with the best one, which it also holds."""
    folder = RunFolder(path.parent.parent)
    ranked = checkpoint.get("callbacks", {}).get("best", {})
    if path != folder.last or not ranked.get("ranking") or not folder.best.is_file():
        return
    (best, step), metric = ranked["ranking"][0], ranked["metric"]
    last = _last_value(checkpoint, metric)
    if last is not None and _is_far_worse(metric.partition(".")[2], ranked["mode"], last, best):
        warn(
            f"{path} is far worse than best.pt: {metric} is {last:,.6g}, and was {best:,.6g} at "
            f"step {step}. To use that one, name {shlex.quote(str(folder.best))}"
        )


def _last_value(checkpoint: dict[str, Any], metric: str) -> float | None:
    """Return the metric's latest value, or None if it says nothing about these weights."""
    loader, _, name = metric.partition(".")
    task = checkpoint.get("hparams", {}).get("task")
    if loader.startswith("train") and isinstance(task, dict) and task.get("target_bpp"):
        return None  # the training loss moves with lambda
    counters = checkpoint["counters"]
    for epoch in (counters["epoch_metrics"], *reversed(counters["experiment_metrics"].values())):
        if "restored_step" in epoch.get("_epoch_", {}):
            return None  # early stopping has put back other weights
        if name in epoch.get(loader, {}):
            return float(epoch[loader][name])
    return None


def _is_far_worse(name: str, mode: str, last: float, best: float) -> bool:
    if math.isnan(last):
        return True
    for axis, value in comparable({name: best}).items():  # which has MS-SSIM in dB too
        if mode == "max" and Measure.named(axis).unit == "dB":
            return value - comparable({name: last}).get(axis, last) > _DECIBELS
    return best - last > abs(best) / 2 if mode == "max" else last - best > abs(best)
