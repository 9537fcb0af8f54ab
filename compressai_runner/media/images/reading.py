"""The one reader of image files. Every image becomes 8-bit RGB, upright."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageCms, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from torch import Tensor

from compressai_runner.media.images import depth
from compressai_runner.media.images.picture import Picture
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched

MAX_PIXELS = 128_000_000
REDUCED = "reduced to 8 bits"
_NO_ALPHA = "alpha dropped"
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels. Cut it into pieces"
# `ImageOps.exif_transpose` also writes the tags back, which fails on some cameras' own.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    """Known without decoding. The sides may be those before a rotation."""

    width: int
    height: int
    losses: tuple[str, ...] = ()


def read_header(path: str | Path) -> Header:
    with _opened(path) as image:
        alpha = [_NO_ALPHA] * image.has_transparency_data
        return Header(*image.size, (*_losses(image, depth.white_of(image)), *alpha))


def read_image(path: Path, name: str | None = None) -> Picture:
    with _opened(path) as image:
        pixels, conversions = from_pillow(image)
    return Picture(name or path.name, pixels, conversions)


def from_pillow(image: Image.Image) -> tuple[Tensor, tuple[str, ...]]:
    white = depth.white_of(image)
    notes = _losses(image, white)
    # Pillow turns a TIFF by itself, and a PNG's tags may lie behind its pixels.
    turned = image.format == "TIFF" and image.getexif().get(Tag.Orientation) in _UPRIGHT
    plain = depth.to_eight_bits(image, white) if white > 255 else image
    plain.load()
    if image.format != "TIFF" and (turn := image.getexif().get(Tag.Orientation)) in _UPRIGHT:
        plain, turned = plain.transpose(_UPRIGHT[turn]), True
    if turned:
        notes.append("turned upright by its EXIF tag")
    if plain.mode in ("1", "L", "LA", "La"):
        notes.append("gray repeated as RGB")
    if "transparency" in image.info and image.mode != "P":  # one colour stands for it
        notes.append(_NO_ALPHA)
    elif plain.has_transparency_data:
        plain = (plain.convert("LA") if plain.mode == "La" else plain).convert("RGBA")
        if np.asarray(plain.getchannel("A")).min() < 255:
            notes.append(_NO_ALPHA)
    if not _is_srgb(image.info.get("icc_profile")):
        notes.append("colour profile ignored")
    rgb = plain if plain.mode == "RGB" else plain.convert("RGB")
    return torch.from_numpy(np.array(rgb)).permute(2, 0, 1).contiguous(), tuple(notes)


def _losses(image: Image.Image, white: int) -> list[str]:
    found = {
        REDUCED: white > 255,
        "first frame only": getattr(image, "is_animated", False),
        f"{image.mode} converted to RGB": image.mode in ("CMYK", "YCbCr", "LAB", "HSV"),
    }
    return [loss for loss, applies in found.items() if applies]


def _is_srgb(profile: bytes | None) -> bool:
    with contextlib.suppress(ImageCms.PyCMSError):
        return not profile or "srgb" in ImageCms.getProfileDescription(io.BytesIO(profile)).lower()
    return False


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        with (
            open(path, "rb") as file,  # by name, Pillow maps a gray TIFF and garbles its rotation
            # Many a model's file turns this on, and half a download would then pass for a photo.
            patched(ImageFile, "LOAD_TRUNCATED_IMAGES", False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", module="PIL")  # of odd tags, and of its own limit
            with _identified(file) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(_TOO_LARGE)
                yield image
    except MemoryError:
        raise
    except Exception as error:  # on a damaged file, Pillow's parsers raise errors of any kind
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, Image.DecompressionBombError):
            cause = _TOO_LARGE
        elif isinstance(error, FileNotFoundError) and os.path.islink(path):
            cause = f"it is a link to {os.readlink(path)}, which is not there"
        raise InputError(f"{path} cannot be read: {cause}") from None


def _identified(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        file.seek(0)
        start = file.read(4)
    if start in TiffImagePlugin.PREFIXES:
        file.seek(0)
        (tags := Image.Exif()).load_from_fp(file)
        depth.check_tiff_samples(tags)
        if channels := tags.get(Tag.SamplesPerPixel):
            raise ValueError(f"Pillow has no mode for this TIFF of {channels} channels. Use PNG")
    raise ValueError("it is damaged, or no image that Pillow knows" if start else "it is empty")
