"""The format of a medium's samples, and conversion between whole numbers and a model's floats."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SampleFormat:
    """How many channels a pixel has, and how many bits each sample."""

    channels: int
    depth: int

    @property
    def peak(self) -> int:
        """The largest sample, which PSNR is measured against."""
        return 2**self.depth - 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.depth <= 8 else torch.int32

    def to_float(self, pixels: Tensor) -> Tensor:
        """Scale whole samples to floats from 0 to 1. Floats are returned as they are."""
        if pixels.dtype != self.dtype:
            return pixels
        return pixels.to(torch.get_default_dtype()).div_(self.peak)  # `/` would make two copies

    def quantize(self, pixels: Tensor) -> Tensor:
        """Round and clamp floats from 0 to 1 to whole samples. Whole ones stay as they are."""
        if pixels.dtype == self.dtype:
            return pixels
        return (pixels * self.peak).round_().clamp_(0, self.peak).to(self.dtype)


#: What image files are read as, and what pictures are shown in.
RGB8 = SampleFormat(channels=3, depth=8)
