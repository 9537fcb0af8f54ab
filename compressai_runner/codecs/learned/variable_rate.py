"""Wraps a variable-rate model as a Codec for each of its levels."""

import bisect
import contextlib
import copy
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from compressai_runner.codecs.codec import Encoded, UndecodableError
from compressai_runner.codecs.learned.formats import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.options import CodingOptions
from compressai_runner.codecs.learned.rate_control import (
    Gains,
    RateArgument,
    checked_levels,
    rate_control,
)
from compressai_runner.support.errors import InputError

# Where levels have fractions, a search for a size ends at this fraction of a level.
_STEPS_IN_A_LEVEL = 20


class VariableRateCodec(LearnedCodec):
    """Codes images with a variable-rate model, and decodes files of any level in its range.

    It encodes at the middle level; `at` and `points` give codecs for the others.
    """

    task_type = "variable_rate"
    level: float
    #: Whether `at` made this codec, which then is one rate point.
    is_point = False

    def __init__(
        self,
        model: Any,
        options: CodingOptions | None = None,
        *,
        levels: Sequence[float] | None = None,
        control: Gains | RateArgument | None = None,
    ) -> None:
        super().__init__(model, options)
        self.control = control or rate_control(model, {})
        self.levels = checked_levels(self.control.count, levels)
        self.level = self.levels[len(self.levels) // 2]
        #: The levels on the device, for those who draw among them there.
        self.level_numbers = torch.tensor(self.levels, device=self.device)

    @classmethod
    def from_task(
        cls, model: Any, keys: Mapping[str, Any], *, trained_so: bool = True
    ) -> "VariableRateCodec":
        options = CodingOptions.from_keys(model, keys)
        control = rate_control(model, keys, trained_so)
        return cls(model, options, levels=keys.get("levels"), control=control)

    def points(self) -> Sequence["VariableRateCodec"]:
        return [self] if self.is_point else [self.at(level) for level in self.levels]

    def at(self, level: float) -> Self:
        """Return a codec that shares this model and encodes at `level`."""
        self.require_level(level)
        level = int(level) if level == int(level) else level
        self.prepare()  # once, for all the copies
        point = copy.copy(self)
        point.level, point.is_point = level, True
        if "source" in self.origin:
            source = self.origin["source"]
            if self.is_point:
                source = source.removesuffix(f":{self.level}")
            point.origin = {**self.origin, "source": f"{source}:{level}"}
        return point

    def require_level(self, level: float) -> None:
        if not self._has(level):
            raise InputError(f"there is no level {level:g}. Choose a number {self._span}.")

    def encode_within(self, pixels: Tensor, max_bytes: int, beside: int = 0) -> Encoded:
        """Encode at the highest level whose file fits into `max_bytes`, found by bisection.

        Where sizes do not rise with the level, a higher one might fit too. `beside` bytes of
        the limit are taken already. A search starts from that level, or from the lowest.
        """
        fine = _STEPS_IN_A_LEVEL if self.control.has_fractions else 1
        encode = functools.cache(lambda step: self.at(step / fine).encode_plainly(pixels))
        steps: Sequence[int] = range(self.levels[0] * fine, self.levels[-1] * fine + 1)
        if not self.control.has_fractions:  # a higher `qp` may mean more bits, or fewer
            falls = len(encode(steps[0]).data) > len(encode(steps[-1]).data)
            steps = self.levels[::-1] if falls else self.levels
        room = max_bytes - beside
        fitting = bisect.bisect_right(steps, room, key=lambda step: len(encode(step).data))
        if not (fitting or self.search):
            least = len(encode(steps[0]).data) + beside
            raise InputError(f"no level fits into {max_bytes:,} bytes. The lowest needs {least:,}.")
        found = steps[max(fitting - 1, 0)]
        if len(encode(whole := found + -found % fine).data) <= room:
            found = whole  # the next, whose header is shorter
        if self.search:
            return LearnedCodec.encode_within(self.at(found / fine), pixels, max_bytes, beside)
        return encode(found)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"level": self.level}

    def arguments_of(self, method: str, images: int = 1) -> dict[str, Any]:
        of_level = self.control.arguments(method, self.level, images)
        return super().arguments_of(method, images) | of_level

    def task_keys(self) -> dict[str, Any]:
        return super().task_keys() | self.control.task_keys()

    def task(self) -> dict[str, Any]:
        return super().task() | {"levels": self.levels}

    def at_level_of(self, stream: container.CodedImage) -> Self:
        has_stray_extras = stream.extras and isinstance(self.control, Gains)
        if stream.level is None or not self._has(stream.level) or has_stray_extras:
            raise UndecodableError(
                f"its level is {stream.level}, and this codec's go {self._span}. "
                "Use the bundle that encoded it."
            )
        return self.at(stream.level)

    def _has(self, level: float) -> bool:
        within = self.levels[0] <= level <= self.levels[-1]
        return within and (self.control.has_fractions or level == int(level))

    @property
    def _span(self) -> str:
        whole = "" if self.control.has_fractions else ", in whole steps"
        return f"from {self.levels[0]} to {self.levels[-1]}{whole}"

    @functools.cached_property
    def digest(self) -> bytes:
        """A digest unlike that of the same weights at a fixed rate, whose files name no level."""
        return hashlib.sha256(super().digest + b"levels").digest()

    def _at_level(self) -> contextlib.AbstractContextManager[None]:
        return self.control.coding(self.level)
