"""Standard codecs, through Pillow's builds of their libraries, each encoding on one thread."""

import importlib.metadata
import io
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from PIL import Image, features
from pydantic import Field
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.codecs.standard.base import Scale, StandardCodec
from compressai_runner.codecs.standard.planes import Subsampling
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.media.images.reading import from_pillow
from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import import_extra, install_command

_QUALITY = Scale("quality", 0, 100)
_RATIO = Scale("ratio", 10000, 1, whole=False)
_USUAL = (10, 20, 35, 50, 65, 80, 90)


@dataclass(frozen=True)
class PillowFormat:
    """Describes an image format: how Pillow names it, its limits and its rate setting."""

    pillow_name: str
    feature: str
    suffix: str
    max_side: int
    scale: Scale = _QUALITY
    bytes_per_pixel: int = 60


FORMATS = {
    "JPEG": PillowFormat("JPEG", "jpg", ".jpg", 65500),
    "WebP": PillowFormat("WEBP", "webp", ".webp", 16383),
    "JPEG 2000": PillowFormat("JPEG2000", "jpg_2000", ".j2k", 2**31, _RATIO),
    "AVIF": PillowFormat("AVIF", "avif", ".avif", 32768, bytes_per_pixel=120),
    "JPEG XL": PillowFormat("JXL", "", ".jxl", 2**30, bytes_per_pixel=120),
}


class PillowCodec(StandardCodec):
    """Codes images in one of `FORMATS` at one quality, with these arguments for Pillow's `save`.

    For JPEG 2000, `quality` is the compression ratio: 24 gives 1 bpp.
    """

    def __init__(self, name: str, quality: float, arguments: dict[str, Any] | None = None) -> None:
        self.name = name
        self.quality = quality
        self.arguments = arguments or {}
        self.format = kind = FORMATS[name]
        self.scale, self.bitstream_suffix = kind.scale, kind.suffix
        self.max_side, self.worker_memory = kind.max_side, kind.bytes_per_pixel
        self.scale.check(name, quality)
        self._library = _library(name)

    def encode(self, pixels: Tensor) -> Encoded:
        file, by_ratio = io.BytesIO(), self.scale == _RATIO
        setting = {"quality_layers": [self.quality]} if by_ratio else {"quality": self.quality}
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        image.save(file, self.format.pillow_name, **self.arguments, **setting)
        return Encoded(file.getvalue())

    def decode(self, data: bytes) -> Tensor:
        return from_pillow(Image.open(io.BytesIO(data)))[0]

    def describe(self) -> dict[str, Any]:
        settings = {self.scale.name: self.quality, **self.arguments}
        return {"codec": self.name, **settings, "library": self._library, "device": "cpu"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _library(self.name)  # a spawned worker must load the plugin too


def _library(name: str) -> str | None:
    """Return the version of the library that codes a format, or raise if it is not installed."""
    if feature := FORMATS[name].feature:
        if feature not in features.get_supported():
            cure = install_command("--upgrade", "pillow")
            raise InputError(f"this Pillow has no {name}. Run: {cure}")
        return features.version(feature)
    import_extra("jxl", name)
    return f"pillow-jxl-plugin {importlib.metadata.version('pillow-jxl-plugin')}"


# The defaults of JPEG and WebP are Pillow's, as in CompressAI's published curves.
@CODECS.register("jpeg", settings=_USUAL, title="JPEG", aliases=["jpg"])
def _jpeg(quality: float, *, subsampling: Subsampling = "420", optimize: bool = False) -> Codec:
    arguments: dict[str, Any] = {"optimize": True} if optimize else {}
    if subsampling != "420":
        arguments["subsampling"] = ":".join(subsampling)
    return PillowCodec("JPEG", quality, arguments)


@CODECS.register("webp", settings=_USUAL, title="WebP")
def _webp(quality: float, *, method: Annotated[int, Field(ge=0, le=6)] = 4) -> Codec:
    return PillowCodec("WebP", quality, {} if method == 4 else {"method": method})


@CODECS.register("avif", settings=_USUAL, title="AVIF")
def _avif(
    quality: float,
    *,
    tune: Literal["psnr", "ssim", "perceptual"] = "psnr",
    speed: Annotated[int, Field(ge=0, le=10)] = 6,
    subsampling: Subsampling = "444",
) -> Codec:
    arguments = {"subsampling": ":".join(subsampling), "speed": speed, "max_threads": 1}
    if tune != "perceptual":  # which is whatever this libavif chooses
        arguments["advanced"] = {"tune": tune}
    return PillowCodec("AVIF", quality, arguments)


# `untuned` changes no byte. It goes into the source and the label, and so admits a PSNR BD-rate.
@CODECS.register("jxl", settings=_USUAL, title="JPEG XL", aliases=["jpegxl"])
def _jxl(
    quality: float, *, effort: Annotated[int, Field(ge=1, le=9)] = 7, untuned: bool = False
) -> Codec:
    return PillowCodec("JPEG XL", quality, {"effort": effort, "num_threads": 0})
