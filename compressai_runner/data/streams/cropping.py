"""Draws the random crop and augmentations of a training sample, and cuts it from its image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from compressai_runner.media.samples import RGB8, SampleFormat


@dataclass(frozen=True)
class Window:
    """Holds a crop's place in its image, with its flips, transposition and channel order."""

    #: The crop's height and width, and those of the part of the image that is shrunk to it.
    size: tuple[int, int]
    span: tuple[int, int]
    top: int
    left: int
    hflip: bool
    vflip: bool
    transpose: bool
    channels: list[int]
    samples: SampleFormat = RGB8

    def cut(self, pixels: Tensor) -> Tensor:
        """Cut this crop from an image of (channels, height, width), and augment it."""
        crop = pixels[:, self.top : self.top + self.span[0], self.left : self.left + self.span[1]]
        crop = crop if self.span == self.size else _shrunk(crop, self.size, self.samples)
        if flips := [axis for axis, flip in ((1, self.vflip), (2, self.hflip)) if flip]:
            crop = crop.flip(flips)
        crop = crop.transpose(1, 2) if self.transpose else crop
        return crop if self.channels == sorted(self.channels) else crop[self.channels]

    def walk(self, start: int, height: int, width: int) -> list[int]:
        """Describe this crop for `gather`, for an image that begins at `start` in a flat tensor.

        The list holds where each channel begins, then the steps to the next row and the next
        column.
        """
        top = self.top + self.size[0] - 1 if self.vflip else self.top
        left = self.left + self.size[1] - 1 if self.hflip else self.left
        corners = [start + (channel * height + top) * width + left for channel in self.channels]
        steps = [-width if self.vflip else width, -1 if self.hflip else 1]
        return corners + (steps[::-1] if self.transpose else steps)


def _shrunk(pixels: Tensor, size: tuple[int, int], samples: SampleFormat) -> Tensor:
    """Resize with an antialiased bicubic filter, as Pillow does. Whole samples stay whole."""
    small = F.interpolate(samples.to_float(pixels)[None], size, mode="bicubic", antialias=True)[0]
    return small.clamp(0, 1) if pixels.is_floating_point() else samples.quantize(small)


def gather(pixels: Tensor, walks: Tensor, size: tuple[int, int]) -> Tensor:
    """Cut a batch of crops from images that lie end to end, in a few kernels for any sizes."""
    down, across = (torch.arange(side, device=pixels.device) for side in size)
    rows = walks[:, :-2, None] + walks[:, -2, None, None] * down
    columns = walks[:, -1, None] * across
    return pixels.take(rows[..., None] + columns[:, None, None])


@dataclass(frozen=True)
class Cropper:
    """Draws random crops of one (height, width), with the augmentations that `augment` names.

    With `downscale`, a range of factors, a crop is a larger part of its image, shrunk. That costs
    less than shrinking the whole image first. A small image is shrunk only as far as it allows.
    """

    size: tuple[int, int]
    augment: Sequence[str]
    downscale: Sequence[float] | None = None
    samples: SampleFormat = RGB8

    def draw(self, height: int, width: int, random: np.random.Generator) -> Window:
        rows, columns = self.size
        if self.downscale:
            low, high = self.downscale
            zoom = min(1 / random.uniform(low, high), height / rows, width / columns)
            rows, columns = round(rows * zoom), round(columns * zoom)
        top, left = (int(random.integers(room + 1)) for room in (height - rows, width - columns))
        kinds = ("hflip", "vflip", "transpose", "shuffle_channels")
        hflip, vflip, transpose, shuffle = (
            coin < 0.5 and kind in self.augment
            for coin, kind in zip(random.random(4).tolist(), kinds, strict=True)
        )
        channels = (random.permutation if shuffle else np.arange)(self.samples.channels).tolist()
        turns = hflip, vflip, transpose
        return Window(self.size, (rows, columns), top, left, *turns, channels, self.samples)
