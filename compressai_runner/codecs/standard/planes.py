"""Converts an image to the YUV planes that a video encoder takes, and back."""

from typing import Literal

from torch import Tensor

from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.samples import RGB8

Subsampling = Literal["444", "422", "420"]
Depth = Literal[8, 10]


class StillColour(Colour):
    """Converts between 8-bit RGB pixels and planes.

    Full-range chroma is centred on a whole sample, as the standards have it. For clips it lies
    between two, as in CompressAI, and that would tint a gray image.
    """

    def planes_of(self, pixels: Tensor) -> Planes:
        return self.to_planes(pixels / 255)

    def pixels_of(self, planes: Planes) -> Tensor:
        return RGB8.quantize(self.to_rgb(planes))

    @property
    def _scales(self) -> list[tuple[float, float]]:
        luma, (_, span), _ = super()._scales
        return [luma, *[(2 ** (self.form.depth - 1), span)] * 2]
