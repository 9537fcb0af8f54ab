"""JPEG and WebP, through Pillow with its default settings, as in CompressAI's published curves."""

import io
from typing import Any

from PIL import Image, features
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.data.reading import from_pillow

# Pillow's name for each format's library.
_LIBRARIES = {"JPEG": "jpg", "WebP": "webp"}


class PillowCodec(Codec):
    def __init__(self, name: str, quality: int) -> None:
        self.name = name
        self.quality = quality

    def encode(self, pixels: Tensor) -> Encoded:
        file = io.BytesIO()
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file, self.name, quality=self.quality)
        return Encoded(file.getvalue(), payload_bytes=file.tell())

    def decode(self, data: bytes) -> Tensor:
        return from_pillow(Image.open(io.BytesIO(data)))[0]

    def describe(self) -> dict[str, Any]:
        library = features.version(_LIBRARIES[self.name])
        return {"codec": self.name, "quality": self.quality, "library": library, "device": "cpu"}
