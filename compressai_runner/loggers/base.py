"""The base class of the built-in loggers."""

from dataclasses import dataclass
from typing import Any

from catalyst.core.logger import ILogger

from compressai_runner.training.superlogger import Superlogger


@dataclass(frozen=True)
class Place:
    """The step, epoch and loader at which something is logged."""

    step: int
    epoch: int
    loader: str | None

    def tagged(self, tag: str) -> str:
        """Return a tag with the loader in front, if there is one."""
        return f"{self.loader}/{tag}" if self.loader else tag


def artifact_bytes(artifact: object) -> bytes:
    """Return what the file of an artifact holds that was given as an object, and not as a path."""
    return artifact if isinstance(artifact, bytes) else str(artifact).encode()


def place_of(runner: Any) -> Place:
    """Return the runner's current step, epoch and loader."""
    # A stock Catalyst runner has no count of optimiser steps.
    step = getattr(runner, "step", runner.batch_step)
    aliases = runner.superlogger.aliases if _has_our_log(runner) else {}
    return Place(step, runner.epoch_step, aliases.get(runner.loader_key, runner.loader_key))


def caption_of(runner: Any) -> str:
    """Return what the runner has to say about the image that it is logging, if anything."""
    return runner.superlogger.caption if _has_our_log(runner) else ""


def _has_our_log(runner: Any) -> bool:
    return isinstance(getattr(runner, "superlogger", None), Superlogger)


class Logger(ILogger):
    """A base logger that turns Catalyst's batch, loader and epoch metrics into `log_row` calls."""

    def __init__(self) -> None:
        super().__init__(log_batch_metrics=True, log_epoch_metrics=True)

    def log_metrics(self, metrics: dict[str, Any], scope: str, runner: Any) -> None:
        place = place_of(runner)
        if scope == "epoch":  # the loaders' own metrics came with the scope `loader`
            metrics, place = metrics.get("_epoch_", {}), Place(place.step, place.epoch, "_epoch_")
            metrics = {name: value for name, value in metrics.items() if name != "epoch"}
        # Validation batches all belong to one step, so only their mean is kept.
        if metrics and (scope != "batch" or runner.is_train_loader or place.loader is None):
            self.log_row(metrics, "step" if scope == "batch" else "epoch", place)

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        """Log one row of metrics. `per` is `step` or `epoch`. Subclasses override this."""
