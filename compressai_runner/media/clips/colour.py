"""Converts between a clip's YUV planes and RGB. Full-range BT.709 is CompressAI's conversion."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from compressai_runner.media.clips.formats import CHROMA_STEPS, ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.samples import RGB8
from compressai_runner.support.ycbcr import rgb_of, ycbcr_of


@dataclass(frozen=True)
class Colour:
    """Converts the frames of one clip format between YUV and RGB, with a given matrix and range."""

    form: ClipFormat
    matrix: str
    limited: bool
    #: How chroma is enlarged: `bicubic` or `nearest`.
    upsampling: str = "bicubic"

    def to_rgb(self, planes: Planes) -> Tensor:
        """Convert planes to unclamped RGB floats of (3, height, width)."""
        scaled = zip(planes, self._scales, strict=False)
        y, *others = ((plane.float() - zero) / span for plane, (zero, span) in scaled)
        if self.form.chroma == "400":
            return y.repeat(3, 1, 1)
        chroma = torch.stack(others)[None]
        if self.form.chroma != "444":
            steps = tuple(map(float, CHROMA_STEPS[self.form.chroma]))
            chroma = F.interpolate(chroma, scale_factor=steps, mode=self.upsampling)
        u, v = chroma[0, :, : self.form.height, : self.form.width]
        return self._as_stored(torch.stack(rgb_of(y, u, v, matrix=self.matrix)))

    def to_planes(self, rgb: Tensor) -> Planes:
        """Convert RGB floats to planes. Chroma is averaged over the pixels that share it."""
        red, green, blue = self._as_stored(rgb)
        y, *chroma = ycbcr_of(red, green, blue, matrix=self.matrix)
        u, v = F.avg_pool2d(torch.stack(chroma), CHROMA_STEPS[self.form.chroma], ceil_mode=True)
        scaled = zip((y, u, v), self._scales, strict=True)
        planes = tuple(self._whole(plane * span + zero) for plane, (zero, span) in scaled)
        return planes[: len(self.form.shapes)]

    def both(self, decoded: Planes | Tensor) -> tuple[Planes, Tensor]:
        """Return a frame as planes and as RGB, from whichever of them a codec works in."""
        if not isinstance(decoded, Tensor):
            return decoded, self.to_rgb(decoded)
        planes = self.to_planes(decoded)
        return planes, self.to_rgb(planes) if self.form.chroma == "400" else decoded

    @property
    def rgb_peak(self) -> int:
        """The largest RGB sample, at the bit depth in which the clip is stored."""
        return RGB8.peak if self.form.is_from_rgb else self.form.peak

    def rounded(self, rgb: Tensor) -> Tensor:
        """Round RGB floats from 0 to 1 to whole samples of up to `rgb_peak`."""
        return (rgb * self.rgb_peak).round().clamp(0, self.rgb_peak).short()

    def _as_stored(self, rgb: Tensor) -> Tensor:
        """Round to 8 bits if the frames were RGB, which gives back exactly their own pixels."""
        return RGB8.to_float(RGB8.quantize(rgb)) if self.form.is_from_rgb else rgb

    def _whole(self, values: Tensor) -> Tensor:
        return values.round().clamp(0, self.form.peak).short()

    @property
    def _scales(self) -> list[tuple[float, float]]:
        """Each plane's offset and scale: the sample that means 0, and the span from there to 1."""
        peak, unit = self.form.peak, 2 ** (self.form.depth - 8)
        if self.limited:
            return [(16 * unit, 219 * unit), *[(128 * unit, 224 * unit)] * 2]
        return [(0, peak), *[(peak / 2, peak)] * 2]
