"""The values in which a model takes and returns pixels. All else is RGB from 0 to 1."""

import contextlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, BeforeValidator, FiniteFloat
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compressai_runner.config.schema import Word
from compressai_runner.support.constants import kept
from compressai_runner.support.ycbcr import rgb_of, ycbcr_of


def _from_zero(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (0, value)


def _rising(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[1] <= limits[0]:
        raise ValueError("expected the value of white, such as 255, or [black, white]")
    return limits


Limits = Annotated[
    tuple[FiniteFloat, FiniteFloat], BeforeValidator(_from_zero), AfterValidator(_rising)
]
ColourSpace = Annotated[Literal["rgb", "ycbcr"], Word]


@dataclass(frozen=True)
class PixelRange:
    """The values that a model has for black and for white, and the colours of its channels."""

    low: float = 0
    high: float = 1
    #: `ycbcr` is BT.709 in full range, so that gray has the middle chroma.
    colour: str = "rgb"

    @property
    def is_usual(self) -> bool:
        return self._is_unit and self.colour == "rgb"

    @property
    def _is_unit(self) -> bool:
        return self.low == 0 and self.high == 1

    def to_model(self, x: Tensor) -> Tensor:
        """Convert pixels from 0 to 1, of (..., channels, height, width), to the model's."""
        if self.colour == "ycbcr":
            return _Mix.apply(x, kept(_maps, self.low, self.high, x.device)[0])
        return x if self.is_usual else x * (self.high - self.low) + self.low

    def from_model(self, x_hat: Tensor) -> Tensor:
        """Convert the model's pixels to those from 0 to 1."""
        if self.colour == "ycbcr":
            return _Mix.apply(x_hat, kept(_maps, self.low, self.high, x_hat.device)[1])
        return x_hat if self.is_usual else (x_hat - self.low) / (self.high - self.low)

    def picture(self, x_hat: Tensor) -> Tensor:
        """Clamp the model's pixels in their own colours, and convert them."""
        return self.from_model(x_hat.clamp(self.low, self.high))

    def clamping(self, shape: tuple[int, ...]) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which pictures of this shape are clamped to this range.

        CompressAI's `decompress` ends in `clamp_(0, 1)`, whatever its weights were trained on.
        """
        return contextlib.nullcontext() if self._is_unit else _Clamping(self, shape)

    def task_keys(self) -> dict[str, Any]:
        """Return the task's keys for this range and these colours, without the defaults."""
        keys: dict[str, Any] = {} if self._is_unit else {"pixel_range": [self.low, self.high]}
        return keys if self.colour == "rgb" else keys | {"colour": self.colour}


def _maps(low: float, high: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the affine maps from RGB to YCbCr in this range and back, each as three rows."""
    span, middle = high - low, (low + high) / 2
    planes = torch.stack(ycbcr_of(*torch.eye(3, dtype=torch.float64)))
    offsets = planes.new_tensor([low, middle, middle])
    colours = torch.stack(rgb_of(*torch.eye(3, dtype=torch.float64))) / span
    there = torch.column_stack([span * planes, offsets])
    back = torch.column_stack([colours, -(colours * offsets).sum(1)])
    return there.float().to(device), back.float().to(device)


class _Mix(torch.autograd.Function):
    """Maps three channels in three kernels. A matrix product would be rounded under autocast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows = rows
        return _mixed(x, rows[:, :3], rows[:, 3])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _mixed(upstream, ctx.rows[:, :3].T, ctx.rows.new_zeros(3)), None


def _mixed(x: Tensor, matrix: Tensor, offsets: Tensor) -> Tensor:
    first, second, third = zip(x.split(1, dim=-3), matrix.T[..., None, None], strict=True)
    return offsets[:, None, None].addcmul(*first).addcmul_(*second).addcmul_(*third)


class _Clamping(TorchFunctionMode):
    def __init__(self, pixel_range: PixelRange, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._limits, self._shape = (pixel_range.low, pixel_range.high), shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_clamp = func in (Tensor.clamp_, Tensor.clamp)
        if is_clamp and args[0].shape[1:] == self._shape and args[1:] == (0, 1):
            args = args[0], *self._limits
        return func(*args, **(kwargs or {}))
