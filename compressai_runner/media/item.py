"""The items that are scored: their base class, and an image in memory."""

import hashlib
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor


class Item:
    """One image or clip. Subclasses provide the attributes, as fields or as properties."""

    #: The `noun` of its medium.
    noun: ClassVar[str]
    name: str
    #: What reading it changed or lost.
    conversions: tuple[str, ...]
    width: Any
    height: Any
    #: Identifies the content, whatever file it came from.
    digest: Any


@dataclass(frozen=True)
class Picture(Item):
    """An image whose `pixels` are in memory, as (channels, height, width)."""

    noun = "image"
    name: str
    pixels: Tensor
    conversions: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return self.pixels.shape[2]

    @property
    def height(self) -> int:
        return self.pixels.shape[1]

    @property
    def digest(self) -> str:
        """A hash of the pixels, which is the same whatever file they came from."""
        content = hashlib.sha256(repr(tuple(self.pixels.shape)).encode())
        content.update(self.pixels.cpu().contiguous().numpy().data)
        return content.hexdigest()[:16]
