"""The values in which a model takes and returns pixels. All else works from 0 to 1."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, FiniteFloat
from torch import Tensor
from torch.overrides import TorchFunctionMode


def _from_zero(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (0, value)


def _rising(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[1] <= limits[0]:
        raise ValueError("expected the value of white, such as 255, or [black, white]")
    return limits


Limits = Annotated[
    tuple[FiniteFloat, FiniteFloat], BeforeValidator(_from_zero), AfterValidator(_rising)
]


@dataclass(frozen=True)
class PixelRange:
    """The values that a model has for black and for white."""

    low: float = 0
    high: float = 1

    @property
    def is_usual(self) -> bool:
        return self.low == 0 and self.high == 1

    def to_model(self, x: Tensor) -> Tensor:
        """Scale pixels from 0 to 1 to this range."""
        return x if self.is_usual else x * (self.high - self.low) + self.low

    def from_model(self, x_hat: Tensor) -> Tensor:
        """Scale pixels in this range to 0 to 1."""
        return x_hat if self.is_usual else (x_hat - self.low) / (self.high - self.low)

    def clamping(self, shape: tuple[int, ...]) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which pictures of this shape are clamped to this range.

        CompressAI's `decompress` ends in `clamp_(0, 1)`, whatever its weights were trained on.
        """
        return contextlib.nullcontext() if self.is_usual else _Clamping(self, shape)

    def task_keys(self) -> dict[str, Any]:
        """Return the task's key for this range, unless it is the default."""
        return {} if self.is_usual else {"pixel_range": [self.low, self.high]}


class _Clamping(TorchFunctionMode):
    def __init__(self, pixel_range: PixelRange, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._limits, self._shape = (pixel_range.low, pixel_range.high), shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_clamp = func in (Tensor.clamp_, Tensor.clamp)
        if is_clamp and args[0].shape[1:] == self._shape and args[1:] == (0, 1):
            args = args[0], *self._limits
        return func(*args, **(kwargs or {}))
