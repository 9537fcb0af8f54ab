"""The interface of a codec: samples to bytes, and back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.support.errors import InputError


class UndecodableError(InputError):
    """Bytes from which this codec cannot restore the encoder's image."""


class OtherSymbolsError(UndecodableError):
    """The entropy decoder ran to its end, but not with the encoder's probabilities."""

    #: What it means where one process did both.
    MODELS_FAULT = (
        "decompress() reads other symbols than compress() wrote. Both must compute the same "
        "scales, from what has been decoded so far, and take the symbols in the same order."
    )


class WrongOutputError(InputError):
    """The model's `compress` or `decompress` returned something else than it must."""


@dataclass(frozen=True)
class Encoded:
    """A whole file. All of it but `payload_bytes` is header; by default none is."""

    data: bytes
    payload_bytes: int | None = None


@dataclass(frozen=True)
class Estimate:
    bits: float
    reconstruction: Tensor


class Codec:
    """One rate point. Pixels are uint8 tensors of (3, height, width), on the CPU."""

    #: False for a model that cannot write bitstreams yet, and has only `estimate`.
    writes_bytes = True
    #: Where it came from, for its point in a result: `source`, `label`, `step`, `config`.
    origin: Mapping[str, Any] = {}
    #: What it codes.
    medium: Medium = IMAGES
    #: The bytes of memory that coding takes for each pixel. If it is set, `evaluate` may run the
    #: codec in several processes at once, so it must not need a GPU.
    worker_memory: int | None = None

    def encode(self, pixels: Tensor) -> Encoded:
        raise NotImplementedError

    def decode(self, data: bytes) -> Tensor:
        raise NotImplementedError

    def points(self) -> Sequence["Codec"]:
        """A codec for each rate point, if this one has several."""
        return [self]

    def estimate(self, pixels: Tensor) -> Estimate | None:
        """What the codec's own probability model predicts, if it has one."""
        return None

    def describe(self) -> dict[str, Any]:
        """The settings that a reviewer needs to repeat this point."""
        return {"codec": type(self).__name__}

    def identity(self) -> str | None:
        """Text that changes whenever the output might. Without it, no finished row is reused."""
        return None

    def check_size(self, width: int, height: int) -> None:
        """Raise InputError if an image of this size cannot be coded here."""
