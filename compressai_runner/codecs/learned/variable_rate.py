"""Wraps one of CompressAI's `*-vbr` models as a Codec for each of its levels."""

import bisect
import contextlib
import copy
import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.codec import Encoded, UndecodableError
from compressai_runner.codecs.learned import container
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.rans import SymbolChecker
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched

#: The models' name for their variable-rate path. Stage 1 is the fixed-rate model.
STAGE = 2
# A search for a size ends at this fraction of a level.
_STEPS_IN_A_LEVEL = 20


def checked_levels(model: Any, levels: Sequence[float] | None) -> list[int]:
    """Check that the model has these levels, and return them in rising order. None means all."""
    if not (hasattr(model, "Gain") and hasattr(model, "lmbda")):
        raise InputError(
            f"{type(model).__name__} has no levels. Use bmshj2018-hyperprior-vbr, "
            "mbt2018-mean-vbr or mbt2018-vbr."
        )
    known = range(len(model.Gain))
    if levels is not None and not (levels and all(level in known for level in levels)):
        raise InputError(f"the levels are 0 to {known[-1]}, not {list(levels)}. Choose among them.")
    return [level for level in known if levels is None or level in levels]


class VariableRateCodec(LearnedCodec):
    """Codes images with a variable-rate model, and decodes files of any level in its range.

    It encodes at the middle level; `at` and `points` give codecs for the others. A level such as
    2.5 has a gain that is interpolated linearly between those of its neighbours.
    """

    level: float

    def __init__(
        self, model: Any, pad_multiple: int = 64, levels: Sequence[float] | None = None
    ) -> None:
        super().__init__(model, pad_multiple)
        self.levels = checked_levels(model, levels)
        self.level = self.levels[len(self.levels) // 2]
        self._is_point = False
        self._hyper_tables: dict[float, Any] = {}

    def points(self) -> Sequence["VariableRateCodec"]:
        return [self] if self._is_point else [self.at(level) for level in self.levels]

    def at(self, level: float) -> "VariableRateCodec":
        """Return a codec that shares this model and encodes at `level`, which may be fractional."""
        if not self._has(level):
            raise InputError(f"there is no level {level:g}. Choose a number {self._span}.")
        level = int(level) if level == int(level) else level
        self.prepare()  # once, for all the copies
        point = copy.copy(self)
        point.level, point._is_point = level, True
        if "source" in self.origin:
            source = self.origin["source"].removesuffix(f":{self.level}" * self._is_point)
            point.origin = {**self.origin, "source": f"{source}:{level}"}
        return point

    def encode_within(self, pixels: Tensor, max_bytes: int) -> Encoded:
        """Encode at the highest level whose file fits into `max_bytes`, found by bisection.

        Where sizes do not rise with the level, a higher one might fit too.
        """
        encode = functools.cache(lambda step: self.at(step / _STEPS_IN_A_LEVEL).encode(pixels))
        steps = range(self.levels[0] * _STEPS_IN_A_LEVEL, self.levels[-1] * _STEPS_IN_A_LEVEL + 1)
        fitting = bisect.bisect_right(steps, max_bytes, key=lambda step: len(encode(step).data))
        if not fitting:
            least = len(encode(steps[0]).data)
            raise InputError(f"no level fits into {max_bytes:,} bytes. The lowest needs {least:,}.")
        found = steps[fitting - 1]
        whole = encode(found + -found % _STEPS_IN_A_LEVEL)  # the next, whose header is shorter
        return whole if len(whole.data) <= max_bytes else encode(found)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"level": self.level}

    def _decode(self, stream: container.CodedImage) -> Tensor:
        if stream.level is None or not self._has(stream.level) or stream.extras:
            raise UndecodableError(
                f"its level is {stream.level}, and this codec's go {self._span}. "
                "Use the bundle that encoded it."
            )
        return LearnedCodec._decode(self.at(stream.level), stream)

    def _has(self, level: float) -> bool:
        return self.levels[0] <= level <= self.levels[-1]

    @property
    def _span(self) -> str:
        return f"from {self.levels[0]} to {self.levels[-1]}"

    @property
    def _gain(self) -> Tensor:
        """This level's gain, interpolated in Python's floats so that every device agrees."""
        gains, (below, share) = self.model.Gain.abs().tolist(), divmod(self.level, 1)
        low, high = gains[int(below)], gains[math.ceil(self.level)]
        return self.model.Gain.new_tensor(low + share * (high - low))

    @property
    def _arguments(self) -> dict[str, Any]:
        return {"stage": STAGE, "s": int(self.level), "inputscale": self._gain}

    @functools.cached_property
    def _digest(self) -> bytes:
        """A digest unlike that of the same weights at a fixed rate, whose files name no level."""
        return hashlib.sha256(super()._digest + b"levels").digest()

    @contextlib.contextmanager
    def _coding(self, height: int, width: int) -> Iterator[SymbolChecker]:
        with super()._coding(height, width) as symbols, contextlib.ExitStack() as stack:
            if getattr(self.model, "vr_entbttlnck", False):
                bottleneck = self.model.entropy_bottleneck
                stack.enter_context(patched(bottleneck, "_buffers", self._tables(bottleneck)))
            yield symbols

    @torch.no_grad()
    def _tables(self, bottleneck: Any) -> Any:
        """Return this level's hyper-latent tables, which depend on it with `vr_entbttlnck`."""
        if self.level not in self._hyper_tables:
            step = self.model.lower_bound_zqstep(self.model.gayn2zqstep(1 / self._gain.view(1)))
            with patched(bottleneck, "_buffers", dict(bottleneck._buffers)):
                bottleneck.update_variable(force=True, qs=step)
                self._hyper_tables[self.level] = bottleneck._buffers
        return self._hyper_tables[self.level]
