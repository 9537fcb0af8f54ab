"""Metrics on the terminal."""

from collections.abc import Mapping

from compressai_runner.loggers.base import Logger, Place
from compressai_runner.support.console import say, warn


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Format metrics to four significant digits, so that an MSE of 4e-4 does not read 0.000."""
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class ConsoleLogger(Logger):
    """Prints one line of metrics for each loader in each epoch, and warns of skipped steps."""

    def __init__(self) -> None:
        super().__init__()
        self._skipped = 0.0

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        if per == "epoch" and place.loader != "_epoch_":
            say(f"epoch {place.epoch} step {place.step} {place.loader}: {format_metrics(metrics)}")
        elif per == "epoch" and metrics.get("skipped_steps", 0) > self._skipped:
            self._skipped = metrics["skipped_steps"]
            warn(f"{self._skipped:.0f} steps skipped so far: NaN or infinite loss or gradient")

    def drop_after(self, step: int) -> None:
        self._skipped = 0.0  # the run's own count has gone back too
