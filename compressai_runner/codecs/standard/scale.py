"""The numbers that a standard codec's rate setting takes."""

import math
from dataclasses import dataclass

from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class Scale:
    """Holds a setting's name, and its values for the smallest and for the largest file."""

    name: str
    smallest: int
    largest: int
    whole: bool = True

    def check(self, codec: str, setting: float) -> None:
        """Raise InputError if the setting is not on this scale."""
        low, high = sorted((self.smallest, self.largest))
        if not low <= setting <= high or (self.whole and setting != int(setting)):
            number = "whole number" if self.whole else "number"
            raise InputError(f"{codec}'s {self.name} is a {number} from {low} to {high}.")

    def steps(self) -> list[float]:
        """List the settings by rising file size: each whole one, or else in steps of about 1%."""
        if self.whole:
            step = 1 if self.smallest < self.largest else -1
            return [*range(self.smallest, self.largest + step, step)]
        span = self.largest / self.smallest
        count = math.ceil(abs(math.log(span, 1.01)))
        return [float(f"{self.smallest * span ** (n / count):.4g}") for n in range(count + 1)]
