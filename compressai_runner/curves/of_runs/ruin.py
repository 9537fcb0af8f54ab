"""Tells ruined weights by their scores: in training, in a checkpoint and in a run's folder."""

import contextlib
import math
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.curves.result.measures import Measure, comparable
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.trainer_run import TrainerRun, folder_at
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError

RATES = ("bpp_noisy", "bpp_estimate", "bpp_loss", "bpp")
#: Weights are ruined at this many times the loss of others on the same images, if confirmed.
FACTOR = 1.5
#: The same for a loss that nothing confirms, and for weights that were trained to different ends.
FACTOR_ALONE = 10.0
#: Twice the error confirms it, which is this many decibels.
_CONFIRMING_FACTOR, _DECIBELS = 2.0, 3.0

#: The loss and, if they are known, the distortion and its product with the rate.
Reading = list[float]


def reading_of(metrics: Mapping[str, float]) -> Reading:
    """Return what the rule needs of a step's or an epoch's metrics.

    Another lambda changes the loss, but raises neither the distortion nor the product. A ruined
    transform raises the first of those, and a ruined entropy model the second.
    """
    if "loss" not in metrics:
        return []
    if "mse" not in metrics and "psnr" not in metrics:
        return [metrics["loss"]]
    distortion = metrics["mse"] if "mse" in metrics else 10 ** -max(metrics["psnr"] / 10, -300)
    rate = next((metrics[name] for name in RATES if name in metrics), 1.0)
    return [metrics["loss"], distortion, distortion * rate]


def is_worse(now: Reading, then: Reading, factor: float) -> bool:
    """Return whether the loss is not finite, or over `factor` times as high with a worse codec."""
    if not math.isfinite(now[0]):
        return True
    pairs = list(zip(now[1:], then[1:], strict=False))
    is_confirmed = not pairs or any(new > _CONFIRMING_FACTOR * old for new, old in pairs)
    return is_confirmed and now[0] > factor * then[0] > 0


def is_ruined(now: Reading, then: Reading, factor: float, is_comparable: bool) -> bool:
    """Compare two readings of the same images.

    Their losses are not comparable if training minimises something else, as with a discriminator
    or a moving lambda. Then the product of distortion and rate takes the place of the loss.
    """
    if is_comparable and then[1:]:
        return is_worse(now, then, factor)
    return is_worse(now[:0:-1] or now, then[:0:-1] or then, max(factor, FACTOR_ALONE))


def check_last(path: Path, checkpoint: Mapping[str, Any], is_named: bool) -> None:
    """Refuse a run's `last.pt` if it is ruined, or only warn if the user has named that file."""
    folder = RunFolder(path.parent.parent)
    ranked = checkpoint.get("callbacks", {}).get("best", {})
    if path != folder.last or not ranked.get("ranking") or not folder.best.is_file():
        return
    (value, step), counters = ranked["ranking"][0], checkpoint["counters"]
    epochs = [*counters["experiment_metrics"].values(), counters["epoch_metrics"]]
    if not (found := _far_worse(epochs, ranked["metric"], value, step)):
        return
    best = shlex.quote(str(folder.best))
    said = f"{path} is far worse than best.pt: {found}. To use that one, name {best}"
    if not is_named:
        raise InputError(f"{said}. To use last.pt all the same, name it.")
    warn(said)


def last_of(path: Path) -> Path:
    """Return the weights that a run's folder stands for. `check_last` judges those of our own."""
    folder = folder_at(path)
    if isinstance(folder, TrainerRun) and folder.read_record() and (found := ruin_of(folder)):
        raise InputError(
            f"{folder.last} is far worse than the best epoch: {found}. To use that one, name "
            f"{shlex.quote(str(folder.best))}. To use the last all the same, name it."
        )
    return folder.last


def ruin_of(folder: RunFolder) -> str | None:
    """Say how a run's last scores are far worse than its best, if they are. It needs no torch."""
    best = folder.record.get("best")
    if best and isinstance(folder, TrainerRun):
        return _far_worse([*folder.epochs.values()], best["metric"], best["value"], best["step"])
    if not best or not folder.metrics.exists():
        return None
    epochs: dict[int, dict[str, Any]] = defaultdict(dict)
    for row in folder.logged_rows():
        with contextlib.suppress(KeyError):
            if row["per"] == "epoch":
                epochs[row["epoch"]][row["loader"]] = row
    return _far_worse(list(epochs.values()), best["metric"], _number(best["value"]), best["step"])


def _far_worse(epochs: Sequence[Any], metric: str, best: float, step: int) -> str | None:
    """Compare the metric's latest value with its best. `epochs` has their metrics by loader."""
    loader, _, name = metric.partition(".")
    scores: list[dict[str, float]] = []
    for epoch in epochs:
        if "restored_step" in epoch.get("_epoch_", {}):
            scores.clear()  # early stopping has put back other weights
        elif name in epoch.get(loader, {}):
            scores.append({key: _number(value) for key, value in epoch[loader].items()})
    if not scores or not _is_far(name, last := scores[-1][name], best):
        return None
    now, then = reading_of(scores[-1]), [reading_of(s) for s in scores if s[name] == best]
    # Each epoch has other training crops, so their scores differ by much more than held-out ones.
    is_training = loader.startswith("train")
    if now and then and (now[1:] or is_training):
        trained = {key for epoch in epochs[-2:] for metrics in epoch.values() for key in metrics}
        is_comparable = not is_training and trained.isdisjoint({"lmbda", "adversarial_loss"})
        if not is_ruined(now, then[-1], FACTOR, is_comparable):
            return None
    return f"{metric} is {last:,.6g}, and was {best:,.6g} at step {step}"


def _is_far(name: str, last: float, best: float) -> bool:
    if math.isnan(last):
        return True
    for axis, value in comparable({name: best}).items():  # which has MS-SSIM in dB too
        if Measure.named(axis).unit == "dB":
            return value - comparable({name: last}).get(axis, last) > _DECIBELS
    return last - best > abs(best) or best - last > abs(best) / 2


def _number(value: Any) -> float:
    """Return NaN for what is no number, since JSON holds NaN and infinity as null."""
    return value if isinstance(value, int | float) else math.nan
