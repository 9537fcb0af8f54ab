"""One of CompressAI's `*-vbr` models, as a Codec for each of its levels."""

import contextlib
import copy
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs import container
from compressai_runner.codecs.codec import Encoded, UndecodableError
from compressai_runner.codecs.learned import LearnedCodec
from compressai_runner.codecs.rans import Watch
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched

#: The models' name for their variable-rate path. Stage 1 is the fixed-rate model.
STAGE = 2


def checked_levels(model: Any, levels: Sequence[float] | None) -> list[int]:
    """Those of the model's levels, in rising order. None means all."""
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
    """Encodes at the middle level, and each of its `points` at its own. All decode any level."""

    level: int

    def __init__(
        self, model: Any, pad_multiple: int = 64, levels: Sequence[float] | None = None
    ) -> None:
        super().__init__(model, pad_multiple)
        self.levels = checked_levels(model, levels)
        self.level = self.levels[len(self.levels) // 2]
        self._is_point = False
        self._hyper_tables: dict[int, Any] = {}

    def points(self) -> Sequence["VariableRateCodec"]:
        return [self] if self._is_point else [self.at(level) for level in self.levels]

    def at(self, level: int) -> "VariableRateCodec":
        if level not in self.levels:
            raise InputError(f"there is no level {level}. Choose from: {self._listed}.")
        self.prepare()  # once, for all the copies
        point = copy.copy(self)
        point.level, point._is_point = level, True
        if "source" in self.origin:
            source = self.origin["source"].removesuffix(f":{self.level}" * self._is_point)
            point.origin = {**self.origin, "source": f"{source}:{level}"}
        return point

    def encode_within(self, pixels: Tensor, max_bytes: int) -> Encoded:
        """At the highest level that fits. From the top, since sizes need not rise with it."""
        sizes = []
        for level in reversed(self.levels):
            if len((encoded := self.at(level).encode(pixels)).data) <= max_bytes:
                return encoded
            sizes.append(len(encoded.data))
        raise InputError(
            f"no level fits into {max_bytes:,} bytes. The smallest file has {min(sizes):,}."
        )

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"level": self.level}

    def _decode(self, stream: container.Stream) -> Tensor:
        if stream.level is None or stream.level not in self.levels or stream.extras:
            raise UndecodableError(
                f"its level is {stream.level}, and this codec has {self._listed}. "
                "Use the bundle that encoded it."
            )
        return LearnedCodec._decode(self.at(stream.level), stream)

    @property
    def _listed(self) -> str:
        return ", ".join(map(str, self.levels))

    @property
    def _arguments(self) -> dict[str, Any]:
        return {"stage": STAGE, "s": self.level}

    @functools.cached_property
    def _digest(self) -> bytes:
        """Not that of the same weights at a fixed rate, whose files name no level."""
        return hashlib.sha256(super()._digest + b"levels").digest()

    @contextlib.contextmanager
    def _coding(self, height: int, width: int) -> Iterator[Watch]:
        with super()._coding(height, width) as watch, contextlib.ExitStack() as stack:
            if getattr(self.model, "vr_entbttlnck", False):
                bottleneck = self.model.entropy_bottleneck
                stack.enter_context(patched(bottleneck, "_buffers", self._tables(bottleneck)))
            yield watch

    @torch.no_grad()
    def _tables(self, bottleneck: Any) -> Any:
        """With `vr_entbttlnck` the hyper-latent's step follows the level, and so must its table."""
        if self.level not in self._hyper_tables:
            gain = self.model.Gain[self.level].abs().view(1)
            step = self.model.lower_bound_zqstep(self.model.gayn2zqstep(1 / gain))
            with patched(bottleneck, "_buffers", dict(bottleneck._buffers)):
                bottleneck.update_variable(force=True, qs=step)
                self._hyper_tables[self.level] = bottleneck._buffers
        return self._hyper_tables[self.level]
