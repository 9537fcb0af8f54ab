"""JPEG 2000, through OpenJPEG: photos by way of Pillow, and other imagery at its full depth."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.codecs.standard.base import only_photos
from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.codecs.standard.planes import StillColour
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError
from compressai_runner.support.stopwatch import Stopwatch

_NAME = "JPEG 2000"
# OpenJPEG's lossy path overflows at 24 bits. Rounding to these costs less than any PSNR shows.
_MAX_BITS = 20
# The search for a size is over PSNRs in this range, and ends this near to the size.
_DECIBELS, _NEAR, _MAX_TRIES = (1.0, 130.0), 0.01, 16


class Jpeg2000(PillowCodec):
    """Codes any samples at a compression ratio. With `klt`, the bands are decorrelated first.

    Pillow has no mode for most imagery, so that goes through imagecodecs. It takes a PSNR and no
    ratio, so the PSNR that gives the ratio is searched for, in time that is not counted.
    """

    def __init__(self, ratio: float, klt: bool) -> None:
        arguments = {"quality_mode": "rates", "irreversible": True, "mct": 1, "no_jp2": True}
        super().__init__(_NAME, ratio, arguments)
        self.klt, self.checks = klt, Stopwatch()

    @property
    def _is_photo(self) -> bool:
        return self.medium.samples == RGB8 and not self.klt

    def check_samples(self, samples: SampleFormat) -> None:
        """Take any."""

    def encode(self, pixels: Tensor) -> Encoded:
        if self._is_photo:
            return super().encode(pixels)
        import imagecodecs

        samples = self.medium.samples
        bands, header = pixels.permute(1, 2, 0).numpy(), b""
        if self.klt:
            header = _principal_axes(bands / samples.peak)
            bands = _Rotation(header, samples.channels).forward(bands / samples.peak)
        elif samples.depth > _MAX_BITS:
            bands = (bands * ((2**_MAX_BITS - 1) / samples.peak)).round()
        bands = np.ascontiguousarray(bands, np.min_scalar_type(2**self._bits - 1))
        options: dict[str, Any] = {"codecformat": "j2k", "reversible": False, "numthreads": 1}
        options |= {"bitspersample": self._bits, "planar": False, "mct": not self.klt}

        def coded(decibels: float) -> bytes:
            # Its type stub has a whole level, but the PSNR goes to OpenJPEG as a float.
            return header + imagecodecs.jpeg2k_encode(bands, decibels, **options)  # type: ignore[arg-type]

        wanted, (low, high) = pixels.numel() * samples.depth / 8 / self.quality, _DECIBELS
        with self.checks.running():
            for _ in range(_MAX_TRIES):
                size = len(coded(middle := (low + high) / 2))
                if abs(size - wanted) <= _NEAR * wanted:
                    break
                low, high = (middle, high) if size < wanted else (low, middle)
        return Encoded(coded(middle))

    def decode(self, data: bytes) -> Tensor:
        if self._is_photo:
            return super().decode(data)
        import imagecodecs

        samples = self.medium.samples
        # The header has a mean and an axis for each band, in float16.
        start = 2 * samples.channels * (1 + samples.channels) if self.klt else 0
        bands = np.atleast_3d(imagecodecs.jpeg2k_decode(data[start:], planar=False, numthreads=1))
        if self.klt:
            bands = _Rotation(data[:start], samples.channels).back(bands) * samples.peak
        elif samples.depth > _MAX_BITS:
            bands = bands * (samples.peak / (2**_MAX_BITS - 1))
        whole = bands.round().clip(0, samples.peak).astype(np.int32)
        return torch.from_numpy(whole).permute(2, 0, 1).to(samples.dtype).contiguous()

    def describe(self) -> dict[str, Any]:
        if self._is_photo:
            return super().describe()
        import imagecodecs

        channels = self.medium.samples.channels
        across = "klt" if self.klt else "colour" if channels in (3, 4) else "none"
        settings: dict[str, Any] = {"ratio": self.quality, "bits": self._bits, "irreversible": True}
        if channels > 1:
            settings["band_transform"] = across
        library = imagecodecs.jpeg2k_version()
        return {"codec": self.name, **settings, "library": library, "device": "cpu"}

    @property
    def _bits(self) -> int:
        return _MAX_BITS if self.klt else min(self.medium.samples.depth, _MAX_BITS)


def _principal_axes(bands: np.ndarray) -> bytes:
    """Return the Karhunen-Loève transform of (height, width, bands), as a file's header."""
    flat = bands.reshape(-1, bands.shape[2])
    centred = flat - flat.mean(0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    return flat.mean(0).astype("<f2").tobytes() + axes[:, ::-1].astype("<f2").tobytes()


class _Rotation:
    """Turns bands from 0 to 1 into principal components of `_MAX_BITS`, by a header's numbers."""

    def __init__(self, header: bytes, channels: int) -> None:
        numbers = np.frombuffer(header, "<f2").astype(np.float64)
        self._mean, self._axes = numbers[:channels], numbers[channels:].reshape(channels, channels)
        self._zero = 2 ** (_MAX_BITS - 1)
        # No pixel is further from the mean than the cube's diagonal; the rest is for rounding.
        self._gain = 0.99 * self._zero / math.sqrt(channels)

    def forward(self, bands: np.ndarray) -> np.ndarray:
        return ((bands - self._mean) @ self._axes * self._gain + self._zero).round()

    def back(self, components: np.ndarray) -> np.ndarray:
        centred = (components.astype(np.float64) - self._zero) / self._gain
        return centred @ np.linalg.inv(self._axes) + self._mean


class FfmpegJpeg2000(PillowCodec):
    """Codes JPEG 2000 as FFmpeg did for the published curve: as limited-range BT.601 planes."""

    def encode(self, pixels: Tensor) -> Encoded:
        return super().encode(torch.stack(self._colour(pixels).planes_of(pixels)).byte())

    def decode(self, data: bytes) -> Tensor:
        planes = super().decode(data)
        return self._colour(planes).pixels_of(tuple(planes))

    def check_samples(self, samples: SampleFormat) -> None:
        only_photos("tune=ffmpeg", samples)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"matrix": "bt601", "colour_range": "limited"}

    @staticmethod
    def _colour(samples: Tensor) -> StillColour:
        return StillColour(ClipFormat(samples.shape[2], samples.shape[1], "444", 8), "bt601", True)


@CODECS.register(
    "jpeg2000", settings=(160, 96, 64, 40, 24, 16, 12), title=_NAME, aliases=["jp2", "j2k"]
)
def _jpeg2000(
    ratio: float, *, tune: Literal["psnr", "ffmpeg"] = "psnr", klt: bool = False
) -> Codec:
    if tune == "psnr":
        return Jpeg2000(ratio, klt)
    if klt:
        raise InputError("FFmpeg has no KLT. Leave out one of the two options.")
    arguments = {"quality_mode": "rates", "irreversible": False, "mct": 0, "no_jp2": True}
    return FfmpegJpeg2000(_NAME, ratio, arguments)
