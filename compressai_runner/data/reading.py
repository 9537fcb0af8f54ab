"""The one reader of image files. Every image becomes 8-bit RGB, upright."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from compressai_runner.support.errors import InputError

MAX_PIXELS = 128_000_000


@dataclass(frozen=True)
class Picture:
    """`pixels` is (3, height, width). `conversions` says what reading changed or lost."""

    name: str
    pixels: Tensor
    conversions: tuple[str, ...] = ()


def to_uint8(pixels: Tensor) -> Tensor:
    """Clamp and round floats in [0, 1] to 8 bits."""
    return pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().clamp(0, 255).byte()


def to_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels


def digest(pixels: Tensor) -> str:
    """Identifies 8-bit pixels, whatever file they came from."""
    content = hashlib.sha256(repr(tuple(pixels.shape)).encode())
    content.update(pixels.cpu().contiguous().numpy().data)
    return content.hexdigest()[:16]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we have a limit
            image = Image.open(path)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not an image that Pillow can open; save it as PNG") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def stored_size(path: Path) -> tuple[int, int]:
    """Width and height from the header alone, before any rotation."""
    with _opened(path) as image:
        return image.size


def read_image(path: Path, name: str | None = None) -> Picture:
    with _opened(path) as image:
        pixels, conversions = from_pillow(image)
    return Picture(name or path.name, pixels, conversions)


def from_pillow(image: Image.Image) -> tuple[Tensor, tuple[str, ...]]:
    notes = []
    if _is_deep(image):
        notes.append("reduced to 8 bits")
    if getattr(image, "n_frames", 1) > 1:
        notes.append("first frame only")
    if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
        notes.append("turned upright by its EXIF tag")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips. The high byte is what it keeps of 16-bit RGB.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            notes.append("alpha dropped")
    elif image.mode in ("1", "L"):
        notes.append("gray repeated as RGB")
    elif image.mode not in ("RGB", "P"):
        notes.append(f"{image.mode} converted to RGB")
    pixels = torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1).contiguous()
    return pixels, tuple(notes)


def _is_deep(image: Any) -> bool:
    """Whether the file has over 8 bits a sample. Pillow shows this only before decoding."""
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError("its samples are floats or signed, so white is unknown; save 8 or 16 bits")
    arguments = image.tile[0][3] if getattr(image, "tile", None) else ""
    raw_mode, *rest = arguments if isinstance(arguments, tuple) else (arguments,)
    deep_ppm = image.format == "PPM" and bool(rest) and rest[-1] > 255
    return (
        image.mode.startswith("I") or deep_ppm or (image.format != "BMP" and ";16" in str(raw_mode))
    )
