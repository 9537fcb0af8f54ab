"""A TensorBoard logger. Catalyst's own uses samples as its x axis, and has no histograms."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import SummaryWriter

from compressai_runner.loggers.base import Logger, Place, place_of

# It would print a line for each NaN of each skipped step. The run reports those once, by itself.
logging.getLogger("tensorboardX.x2num").setLevel(logging.ERROR)


class TensorBoardLogger(Logger):
    """Writes scalars, images and histograms to `tensorboard/`, by optimiser step.

    Args:
        logdir: The run's folder. The runner passes it.
    """

    def __init__(self, logdir: Path) -> None:
        super().__init__()
        self._folder = Path(logdir) / "tensorboard"
        self._purge_from: int | None = None
        self._writer: SummaryWriter | None = None

    @property
    def logger(self) -> SummaryWriter:
        if self._writer is None:
            # `purge_step` hides what was logged after the checkpoint that the run went back to.
            # Without a suffix, a file would replace another from the same second.
            self._writer = SummaryWriter(
                str(self._folder), purge_step=self._purge_from, filename_suffix=f".{time.time_ns()}"
            )
            self._purge_from = None
        return self._writer

    def log_hparams(self, hparams: dict[str, Any], runner: Any = None) -> None:
        lines = [f"    {key}: {value}" for key, value in hparams.items()]  # indent avoids Markdown
        self.logger.add_text("hparams", "\n".join(lines), place_of(runner).step)

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        for name, value in metrics.items():
            self.logger.add_scalar(f"{place.loader}_per_{per}/{name}", value, place.step)

    def log_image(self, tag: str, image: np.ndarray, runner: Any, scope: str | None = None) -> None:
        place = place_of(runner)
        self.logger.add_image(f"{place.loader}/{tag}", image, place.step, dataformats="HWC")

    def log_distribution(
        self, tag: str, values: np.ndarray, runner: Any, scope: str | None = None
    ) -> None:
        place = place_of(runner)
        self.logger.add_histogram(f"{place.loader}/{tag}", values, place.step, bins=64)

    def drop_after(self, step: int) -> None:
        self.close_log()  # only a new file can hide earlier events
        self._purge_from = step + 1

    def flush_log(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close_log(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
