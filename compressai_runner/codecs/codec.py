"""What the evaluator asks of a codec."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Encoded:
    """A whole file. All of it but `payload_bytes` is header."""

    data: bytes
    payload_bytes: int


@dataclass(frozen=True)
class Estimate:
    bits: float
    reconstruction: Tensor


class Codec:
    """One rate point. Pixels are uint8 tensors of (3, height, width), on the CPU."""

    #: False for a model that cannot write bitstreams yet, and has only `estimate`.
    writes_bytes = True

    def encode(self, pixels: Tensor) -> Encoded:
        raise NotImplementedError

    def decode(self, data: bytes) -> Tensor:
        raise NotImplementedError

    def estimate(self, pixels: Tensor) -> Estimate | None:
        """What the codec's own probability model predicts, if it has one."""
        return None

    def describe(self) -> dict[str, Any]:
        """The settings that a reviewer needs to repeat this point."""
        raise NotImplementedError
