"""What the standard codecs share: the scale of a rate setting, and their checks of an image."""

import math
from dataclasses import dataclass

from compressai_runner.codecs.codec import Codec
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError
from compressai_runner.support.memory import require_memory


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


class StandardCodec(Codec):
    """A codec of 8-bit RGB, whose `describe` states all that its output depends on."""

    #: What messages call it.
    name: str
    max_side: int
    worker_memory: int

    def identity(self) -> str:
        return str(self.describe())

    def check_size(self, width: int, height: int) -> None:
        if max(width, height) > self.max_side:
            raise InputError(f"{self.name} takes no side over {self.max_side} pixels.")
        require_memory(width * height * self.worker_memory, f"{width}x{height}")

    def check_samples(self, samples: SampleFormat) -> None:
        only_photos(self.name, samples)


def only_photos(codec: str, samples: SampleFormat) -> None:
    """Refuse any format but 8-bit RGB."""
    if samples != RGB8:
        raise InputError(f"{codec} is run on 8-bit RGB only. For {samples}, use jpeg2000.")
