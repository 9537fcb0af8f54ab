"""Draws the random crop and augmentations of a training sample, and cuts it from its image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from compressai_runner.media.samples import RGB8


@dataclass(frozen=True)
class Window:
    """Holds a square crop's place in its image, with its flips, transposition and channel order."""

    size: int
    top: int
    left: int
    hflip: bool
    vflip: bool
    transpose: bool
    channels: list[int]

    def cut(self, pixels: Tensor) -> Tensor:
        """Cut this crop from an image of (channels, height, width), and augment it."""
        crop = pixels[:, self.top : self.top + self.size, self.left : self.left + self.size]
        if flips := [axis for axis, flip in ((1, self.vflip), (2, self.hflip)) if flip]:
            crop = crop.flip(flips)
        crop = crop.transpose(1, 2) if self.transpose else crop
        return crop if self.channels == sorted(self.channels) else crop[self.channels]

    def walk(self, start: int, height: int, width: int) -> list[int]:
        """Describe this crop for `gather`, for an image that begins at `start` in a flat tensor.

        The list holds where each channel begins, then the steps to the next row and the next
        column.
        """
        top = self.top + self.vflip * (self.size - 1)
        left = self.left + self.hflip * (self.size - 1)
        corners = [start + (channel * height + top) * width + left for channel in self.channels]
        steps = [-width if self.vflip else width, -1 if self.hflip else 1]
        return corners + (steps[::-1] if self.transpose else steps)


def gather(pixels: Tensor, walks: Tensor, size: int) -> Tensor:
    """Cut a batch of crops from images that lie end to end, in a few kernels for any sizes."""
    along = torch.arange(size, device=pixels.device)
    rows = walks[:, :-2, None] + walks[:, -2, None, None] * along
    columns = walks[:, -1, None] * along
    return pixels.take(rows[..., None] + columns[:, None, None])


class Cropper:
    """Draws random square crops of one size, with the augmentations that `augment` names."""

    def __init__(self, size: int, augment: Sequence[str]) -> None:
        self.size = size
        self.augment = augment

    def draw(self, height: int, width: int, random: np.random.Generator) -> Window:
        top, left = (int(random.integers(side - self.size + 1)) for side in (height, width))
        kinds = ("hflip", "vflip", "transpose", "shuffle_channels")
        hflip, vflip, transpose, shuffle = (
            coin < 0.5 and kind in self.augment
            for coin, kind in zip(random.random(4).tolist(), kinds, strict=True)
        )
        channels = (random.permutation if shuffle else np.arange)(RGB8.channels).tolist()
        return Window(self.size, top, left, hflip, vflip, transpose, channels)
