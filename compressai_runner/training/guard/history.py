"""Tells from a loader's history whether its loss has blown up. See docs/train/divergence.md.

It works on plain numbers, one reading after the other, so what it finds does not depend on when the
readings are fetched from the device.
"""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from compressai_runner.curves.of_runs.ruin import FACTOR_ALONE, RATES, Reading, is_worse

#: The metrics that a reading is made of.
WATCHED = ("loss", "mse", "psnr", *RATES)

#: By default, a loss is too high at this many times its level, if a distortion confirms it.
FACTOR = 3.0
_BLOCK = 50
# Until a block is complete the level is the first loss times this, since one step says little.
_FIRST_LEEWAY = 30.0


@dataclass
class History:
    """What one loader's readings have been. Its fields are plain data, for checkpoints."""

    #: What a reading is compared with. It is empty while there is nothing to compare with.
    level: Reading = field(default_factory=list)
    is_provisional: bool = False
    #: The good training steps since the level was last looked at.
    block: list[Reading] = field(default_factory=list)
    #: By how many the bad readings outnumber the good ones, since the step `onset`.
    excess: int = 0
    onset: int = 0
    #: The highest loss since then, which is NaN while all the bad readings were not finite.
    peak: float = math.nan
    last_good: int = 0

    def add_skipped(self, step: int) -> None:
        """Count a step that was skipped because its loss or a gradient was not finite."""
        self._count(step, True, math.nan)

    def add_unjudged(self, step: int) -> None:
        """Count a step that was taken, in a run that only watches for skipped ones."""
        self.excess, self.last_good = 0, step

    def add_step(self, step: int, reading: Reading, factor: float | None) -> None:
        """Judge a training step against the best block of steps so far."""
        if not self.last_good:
            self.excess = 0  # fp16 starts with skipped steps, which say nothing of the weights
            if reading[0] > 0:
                self.level, self.is_provisional = [reading[0] * _FIRST_LEEWAY, *reading[1:]], True
        is_bad = self._is_bad(reading, factor)
        self._count(step, is_bad, reading[0])
        if not is_bad and all(map(math.isfinite, reading)):
            self.block.append(reading)
        if len(self.block) == _BLOCK:
            self._end_block(factor)

    def add_validation(self, step: int, reading: Reading, factor: float | None) -> None:
        """Judge a validation against the last good one, since overfitting is slow and no fault."""
        is_bad = self._is_bad(reading, factor)
        self._count(step, is_bad, reading[0])
        if not is_bad:
            self.level = reading if 0 < reading[0] < math.inf else []

    @property
    def is_stuck(self) -> bool:
        """Whether the bad readings were all not finite, so that the weights have not moved."""
        return math.isnan(self.peak)

    def describe(self, loader: str, step: int) -> str:
        """Say what has happened since the onset."""
        span = f"at step {step}" if step == self.onset else f"in steps {self.onset} to {step}"
        if not self.is_stuck:
            usual = self.level[0] / (_FIRST_LEEWAY if self.is_provisional else 1)
            return f"{loader}.loss rose from {usual:.4g} to {self.peak:.4g} {span}"
        what = "the loss or a gradient" if loader.startswith("train") else f"{loader}.loss"
        return f"{what} was NaN or infinite {span}"

    def _is_bad(self, reading: Reading, factor: float | None) -> bool:
        return bool(self.level) and is_worse(reading, self.level, self._factor(factor))

    def _factor(self, given: float | None) -> float:
        return given or (FACTOR if self.level[1:] else FACTOR_ALONE)

    def _count(self, step: int, is_bad: bool, loss: float) -> None:
        if not is_bad:
            self.excess, self.last_good = max(0, self.excess - 1), step
            return
        if not self.excess:
            self.onset, self.peak = step, math.nan
        self.excess += 1
        if math.isfinite(loss) and not loss <= self.peak:
            self.peak = loss

    def _end_block(self, factor: float | None) -> None:
        """Take the block's level if it is the best so far, or if the objective has changed."""
        columns: list[Any] = list(zip(*self.block, strict=False))
        level = [statistics.quantiles(column, n=10)[-1] for column in columns]
        self.block = []
        is_best = not self.level or self.is_provisional or level[0] < self.level[0]
        if min(columns[0]) <= 0:  # a ratio means nothing for such a loss
            self.level = []
        elif is_best or statistics.median(columns[0]) > self._factor(factor) * self.level[0]:
            self.level = level
        self.is_provisional = False
