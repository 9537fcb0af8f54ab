"""An image in memory."""

import hashlib
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Picture:
    """`pixels` is (3, height, width). `conversions` says what reading changed or lost."""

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
        """Identifies the pixels, whatever file they came from."""
        content = hashlib.sha256(repr(tuple(self.pixels.shape)).encode())
        content.update(self.pixels.cpu().contiguous().numpy().data)
        return content.hexdigest()[:16]
