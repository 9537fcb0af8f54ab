"""The format of a medium's samples, and conversion between whole numbers and a model's floats.

Pixels are always held as whole numbers from 0 to the format's `peak`, whatever their files hold.
Signed samples are shifted for that, and floats are scaled to as many steps as float32 has.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from compressai_runner.config.schema import Number
from compressai_runner.config.signatures import convert

MAX_CHANNELS = 1024
#: A model computes in float32, which tells no more levels apart.
MAX_DEPTH = 24


def _number(value: Any) -> int | float:
    """Read a number from a config or a flag. It stays a float if it was written as one."""
    if isinstance(value, str):
        value = int(value) if value.strip().lstrip("+-").isdecimal() else float(value)
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in (int, float) or not abs(value) < 1e38:
        raise ValueError
    return value


def _peak(value: Any) -> int | list[int] | list[float]:
    """Check a peak or a range, and spell it in one way: only floats have a decimal point."""
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2},\d{3}", value.strip()):
        raise ValueError("expected a number without a comma, or a range in brackets")
    given = value.strip("[]() ").split(",") if isinstance(value, str) else value
    given = given if isinstance(given, list | tuple) else [given]
    try:
        low, high = map(_number, [0, *given] if len(given) == 1 else given)
    except ValueError:
        raise ValueError("expected the largest sample, such as 4095, or [least, largest]") from None
    if high <= low:
        raise ValueError("expected a largest sample that is above the least")
    has_point = len(given) == 2 and float in (type(low), type(high))
    if has_point or high != int(high) or high - low <= 2:  # as with [0, 1] and [-1, 1]
        return [float(low), float(high)]
    if high - low >= 2**MAX_DEPTH:
        raise ValueError(f"expected a range of under {2**MAX_DEPTH:,}, which float32 can hold")
    return [int(low), int(high)] if low else int(high)


Channels = Annotated[int, Number, Field(ge=1, le=MAX_CHANNELS)]
Peak = Annotated[Any, BeforeValidator(_peak)]


def checked_keys(prefix: str = "", /, **keys: Any) -> dict[str, Any]:
    """Check `channels` and `peak`, and return those that are given, in their one spelling."""
    kinds = {"channels": Channels, "peak": Peak}
    return {k: convert(v, kinds[k], prefix + k) for k, v in keys.items() if v is not None}


@dataclass(frozen=True)
class SampleFormat:
    """How many channels a pixel has, how many bits each sample, and what files hold for them."""

    channels: int
    depth: int
    #: The least and the largest sample in a file, unless they are 0 and all bits set.
    limits: tuple[float, float] | None = None
    is_float: bool = False

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "SampleFormat":
        """Check `channels` and `peak`, of which either may be absent, and return their format."""
        given = checked_keys("task.", channels=keys.get("channels"), peak=keys.get("peak"))
        channels, peak = given.get("channels", 3), given.get("peak", 255)
        low, high = peak if isinstance(peak, list) else (0, peak)
        if isinstance(low, float):
            return cls(channels, MAX_DEPTH, (low, high), is_float=True)
        depth = (high - low).bit_length()
        return cls(channels, depth, None if (low, high) == (0, 2**depth - 1) else (low, high))

    def keys(self) -> dict[str, Any]:
        """Return the `channels` and `peak` from which `from_keys` makes this format."""
        low, high = self.span
        return {"channels": self.channels, "peak": [low, high] if low or self.is_float else high}

    def __str__(self) -> str:
        if self == RGB8:
            return "8-bit RGB"
        bands = "1 band" if self.channels == 1 else f"{self.channels} bands"
        return f"{bands} from {self.span[0]} to {self.span[1]}"

    @property
    def span(self) -> tuple[float, float]:
        """The least and the largest sample, as a file holds them."""
        return self.limits or (0, 2**self.depth - 1)

    @property
    def peak(self) -> int:
        """The largest of the whole numbers, which PSNR is measured against."""
        return 2**self.depth - 1 if self.is_float else int(self.span[1] - self.span[0])

    @property
    def rgb_images(self) -> int:
        """How many RGB images hold as many samples as one in this format, of the same size."""
        return math.ceil(self.channels / 3)

    @property
    def step(self) -> float:
        """The difference in a file's samples that one whole number stands for."""
        return (self.span[1] - self.span[0]) / self.peak if self.is_float else 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.depth <= 8 else torch.int32

    def holds(self, pixels: Tensor) -> bool:
        """Return whether these are whole samples of this format, counted from 0."""
        return (
            pixels.dtype == self.dtype and 0 <= int(pixels.min()) <= int(pixels.max()) <= self.peak
        )

    def to_float(self, pixels: Tensor) -> Tensor:
        """Scale whole samples to floats from 0 to 1. Floats are returned as they are."""
        if pixels.dtype != self.dtype:
            return pixels
        return pixels.to(torch.get_default_dtype()).div_(self.peak)  # `/` would make two copies

    def for_model(self, images: Tensor) -> Tensor:
        """Scale a batch of whole numbers, as files hold them, to 0 to 1. Floats are so already."""
        if self == RGB8 or images.is_floating_point():
            return self.to_float(images)
        low, high = self.span
        return (images.to(torch.get_default_dtype()) - low) / (high - low)

    def quantize(self, pixels: Tensor) -> Tensor:
        """Round and clamp floats from 0 to 1 to whole samples. Whole ones stay as they are."""
        if pixels.dtype == self.dtype:
            return pixels
        exact = pixels.double() if self.depth > 20 else pixels  # float32 would miss some steps
        return (exact * self.peak).round_().clamp_(0, self.peak).to(self.dtype)

    def from_photo(self, photo: Tensor) -> Tensor:
        """Make pixels for a trial out of 8-bit RGB, whose colours take turns as the bands."""
        return self.quantize(RGB8.to_float(photo[torch.arange(self.channels) % 3]))

    def in_8_bit_levels(self, pixels: Tensor) -> Tensor:
        """Scale whole samples to floats from 0 to 255, in which tolerances are stated."""
        return pixels * (RGB8.peak / self.peak)

    def from_stored(self, samples: np.ndarray) -> Tensor:
        """Convert a file's samples of (channels, height, width), which must lie in `span`."""
        pixels = torch.empty(samples.shape, dtype=self.dtype)
        for band, stored in zip(pixels.numpy(), samples, strict=True):
            levels = (stored.astype(np.float64) - self.span[0]) / self.step
            band[...] = levels.round().clip(0, self.peak)
        return pixels

    def to_stored(self, pixels: Tensor) -> np.ndarray:
        """Convert pixels back to a file's samples, in float32 or the least type that holds them."""
        low, high = self.span
        least = -max(math.ceil(-low), int(high) + 1) if low < 0 else int(high)
        kind = np.float32 if self.is_float else np.min_scalar_type(least)
        return np.stack(
            [(band * np.float64(self.step) + low).astype(kind) for band in pixels.numpy()]
        )


#: What image files are read as without `channels` and `peak`, and what pictures are shown in.
RGB8 = SampleFormat(channels=3, depth=8)
