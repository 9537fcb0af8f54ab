"""Standard codecs, through Pillow's builds of their libraries, each encoding on one thread."""

import functools
import importlib.metadata
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, features
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.media.images.reading import from_pillow
from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import import_extra, install_command
from compressai_runner.support.memory import require_memory


@dataclass(frozen=True)
class PillowFormat:
    """Describes an image format: how Pillow writes it, its limits and its rate setting.

    `words` are its names in a source, and `usual` are the settings for a source that gives none.
    """

    pillow_name: str
    feature: str
    words: tuple[str, ...]
    suffix: str
    max_side: int
    options: Mapping[str, Any] = field(default_factory=dict)
    usual: tuple[int, ...] = (10, 20, 35, 50, 65, 80, 90)
    setting: str = "quality"
    limits: tuple[int, int] = (0, 100)
    bytes_per_pixel: int = 60


# JPEG and WebP have Pillow's defaults, as in CompressAI's published curves.
FORMATS = {
    "JPEG": PillowFormat("JPEG", "jpg", ("jpeg", "jpg"), ".jpg", 65500),
    "WebP": PillowFormat("WEBP", "webp", ("webp",), ".webp", 16383),
    "JPEG 2000": PillowFormat(
        "JPEG2000",
        "jpg_2000",
        ("jpeg2000", "jp2", "j2k"),
        ".j2k",
        2**31,
        {"quality_mode": "rates", "irreversible": True, "mct": 1, "no_jp2": True},
        usual=(160, 96, 64, 40, 24, 16, 12),
        setting="ratio",
        limits=(1, 10000),
    ),
    "AVIF": PillowFormat(
        "AVIF",
        "avif",
        ("avif",),
        ".avif",
        32768,
        {"subsampling": "4:4:4", "speed": 6, "max_threads": 1},
        bytes_per_pixel=120,
    ),
    "JPEG XL": PillowFormat(
        "JXL",
        "",
        ("jxl", "jpegxl"),
        ".jxl",
        2**30,
        {"effort": 7, "num_threads": 0},
        bytes_per_pixel=120,
    ),
}


class PillowCodec(Codec):
    """Codes images in one of `FORMATS` at one quality, through Pillow.

    For JPEG 2000, `quality` is the compression ratio: 24 gives 1 bpp.
    """

    def __init__(self, name: str, quality: float) -> None:
        self.name = name
        self.quality = quality
        self.format = kind = FORMATS[name]
        (low, high), whole = kind.limits, kind.setting == "quality"
        if not low <= quality <= high or (whole and quality != int(quality)):
            number = "whole number" if whole else "number"
            raise InputError(f"{name}'s {kind.setting} is a {number} from {low} to {high}.")
        self.worker_memory: int = kind.bytes_per_pixel
        self.bitstream_suffix = kind.suffix
        self._library = _library(name)

    def encode(self, pixels: Tensor) -> Encoded:
        file, by_ratio = io.BytesIO(), self.format.setting == "ratio"
        setting = {"quality_layers": [self.quality]} if by_ratio else {"quality": self.quality}
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        image.save(file, self.format.pillow_name, **self.format.options, **setting)
        return Encoded(file.getvalue())

    def decode(self, data: bytes) -> Tensor:
        return from_pillow(Image.open(io.BytesIO(data)))[0]

    def describe(self) -> dict[str, Any]:
        settings = {self.format.setting: self.quality, **self.format.options}
        return {"codec": self.name, **settings, "library": self._library, "device": "cpu"}

    def identity(self) -> str:
        return str(self.describe())

    def check_size(self, width: int, height: int) -> None:
        if max(width, height) > self.format.max_side:
            raise InputError(f"{self.name} takes no side over {self.format.max_side} pixels.")
        require_memory(width * height * self.worker_memory, f"{width}x{height}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.quality)  # a spawned worker must load the plugin too


def _library(name: str) -> str | None:
    """Return the version of the library that codes a format, or raise if it is not installed."""
    if feature := FORMATS[name].feature:
        if feature not in features.get_supported():
            cure = install_command("--upgrade", "pillow")
            raise InputError(f"this Pillow has no {name}. Run: {cure}")
        return features.version(feature)
    import_extra("jxl", name)
    return f"pillow-jxl-plugin {importlib.metadata.version('pillow-jxl-plugin')}"


for _title, _format in FORMATS.items():
    _name, *_aliases = _format.words
    _register = CODECS.register(_name, settings=_format.usual, title=_title, aliases=_aliases)
    _register(functools.partial(PillowCodec, _title))
