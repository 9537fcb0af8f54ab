"""Reads image files. Every command uses it, so all see the same pixels.

Photos become upright 8-bit RGB. Under any other sample format, a file's samples stay as they are.
"""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile, PngImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from torch import Tensor

from compressai_runner.media.images import bands, depth, refusals
from compressai_runner.media.images.alpha import filled, keyed_alpha
from compressai_runner.media.images.colour_space import is_srgb
from compressai_runner.media.images.refusals import OtherSamples
from compressai_runner.media.item import Picture
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched

MAX_PIXELS = 128_000_000
REDUCED = "reduced to 8 bits"
NO_ALPHA, FILLED = "alpha dropped", "hidden pixels filled in"
NO_PROFILE, ONE_FRAME = "colour profile ignored", "first frame only"
GRAY = "gray repeated as RGB"
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels. Cut it into pieces"
# These undo each EXIF orientation. `ImageOps.exif_transpose` is not used, because it also rewrites
# the tags, which fails on some cameras' files.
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
    """Holds an image's size and what reading it may lose, as known without decoding it.

    The width and height may be those before the image is turned upright.
    """

    width: int
    height: int
    losses: tuple[str, ...] = ()


def read_header(path: str | Path, samples: SampleFormat = RGB8) -> Header:
    """Read a file's header without decoding its pixels, so that large folders are checked quickly.

    Args:
        path: The image file.
        samples: The format that it will be read in.

    Returns:
        The image's size, and the conversions that may lose something.

    Raises:
        InputError: If the header shows that the file cannot be read.
    """
    with opened(path) as file:
        if not is_photo(file, samples):
            return Header(*_checked_size(file, samples))
        with identified(file) as image:
            alpha = (NO_ALPHA, FILLED) if image.has_transparency_data else ()
            return Header(*image.size, (*_losses(image, depth.white_of(image)), *alpha))


def read_image(path: Path, name: str | None = None, samples: SampleFormat = RGB8) -> Picture:
    """Decode an image file.

    Args:
        path: The image file.
        name: The picture's name, which defaults to the file's.
        samples: The format to read it in. With 8-bit RGB, any photo is converted to that.

    Returns:
        The picture, with the conversions that were applied.

    Raises:
        InputError: If the file is missing, damaged, too large or of a kind that is not read, or if
            the format would lose a band or most of its precision.
    """
    name = name or path.name
    with opened(path) as file:
        if not is_photo(file, samples):
            _checked_size(file, samples)
            if (stored := bands.read_bands(file, samples.channels)) is not None:
                return Picture(name, bands.as_pixels(stored, samples))
        with identified(file) as image:
            if samples != RGB8 and depth.white_of(image) > 255:
                raise ValueError(f"Pillow would scale this {image.format}. Save it as PNG or TIFF")
            pixels, conversions = from_pillow(image)
        if samples == RGB8:
            return Picture(name, pixels, conversions)
        kept = tuple(change for change in conversions if change != GRAY)
        return Picture(name, bands.as_pixels(pixels.numpy(), samples), kept)


def from_pillow(image: Image.Image) -> tuple[Tensor, tuple[str, ...]]:
    """Convert a Pillow image to upright 8-bit RGB.

    Args:
        image: Any Pillow image. Pass a file's image before it is loaded, because loading keeps
            only the high byte of 16-bit colour.

    Returns:
        The pixels as a uint8 tensor of shape (3, height, width), and the conversions applied.

    Raises:
        ValueError: If the samples are floats or signed, or of a kind that Pillow misreads.
        OtherSamples: If 8-bit RGB would lose a band, or most of the precision.
    """
    return taken_apart(image)[:2]


def taken_apart(image: Image.Image) -> tuple[Tensor, tuple[str, ...], np.ndarray | None]:
    """Return what `from_pillow` does, and the upright alpha in 8 bits, unless it is all opaque."""
    white, alpha = depth.white_of(image), keyed_alpha(image)
    notes = _losses(image, white)
    # Loading turns a TIFF upright and deletes its tag, so that tag is read first. Other formats'
    # tags are read afterwards, because looking for a PNG's tags loads it.
    turn = _upright_turn(image) if image.format == "TIFF" else None
    plain = depth.to_eight_bits(image, white, turn) if white > 255 else image
    plain.load()
    if image.format != "TIFF" and (turn := _upright_turn(image)) is not None:
        plain, alpha = plain.transpose(turn), alpha and alpha.transpose(turn)
    if turn is not None:
        notes.append("turned upright by its EXIF tag")
    if plain.mode in ("1", "L", "LA", "La"):
        notes.append(GRAY)
    if alpha is None and plain.has_transparency_data:
        plain = (plain.convert("LA") if plain.mode == "La" else plain).convert("RGBA")
        alpha = plain.getchannel("A")
        if image.format == "TIFF":
            refusals.check_alpha(np.asarray(plain), getattr(image, "tag_v2", {}))
    rgb = plain if plain.mode == "RGB" else plain.convert("RGB")
    least = 255 if alpha is None else np.asarray(alpha).min()
    if least < 255:
        notes.append(NO_ALPHA)
    if alpha is not None and least == 0:
        rgb = filled(rgb, alpha)
        notes.append(FILLED)
    if not is_srgb(image.info.get("icc_profile")):
        notes.append(NO_PROFILE)
    pixels = torch.from_numpy(np.array(rgb)).permute(2, 0, 1).contiguous()
    return pixels, tuple(notes), np.asarray(alpha) if least < 255 else None


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Return the turn that the image's EXIF orientation asks for, if any."""
    return _UPRIGHT.get(image.getexif().get(Tag.Orientation, 1))


def _losses(image: Image.Image, white: int) -> list[str]:
    """List the lossy conversions that the image's header calls for."""
    found = {
        REDUCED: white > 255,
        ONE_FRAME: getattr(image, "is_animated", False),
        f"{image.mode} converted to RGB": image.mode in ("CMYK", "YCbCr", "LAB", "HSV"),
    }
    return [loss for loss, applies in found.items() if applies]


def is_photo(file: IO[bytes], samples: SampleFormat) -> bool:
    return samples == RGB8 and not bands.is_array(file)


def _checked_size(file: IO[bytes], samples: SampleFormat) -> tuple[int, int]:
    """Return the width and height of a file that is no photo, and refuse it if it is too large."""
    if (shape := bands.shape_of(file, samples.channels)) is None:
        with identified(file) as image:
            return image.size
    count, height, width = shape
    if count > 4 or count < samples.channels:  # else some bands may prove to hold nothing
        bands.check_count(count, samples)
    if max(count, 3) * height * width > 3 * MAX_PIXELS:
        raise ValueError(
            f"it has over {3 * MAX_PIXELS // max(count, 3):,} pixels. Cut it into tiles"
        )
    return width, height


@contextlib.contextmanager
def opened(path: str | Path) -> Iterator[IO[bytes]]:
    """Open an image file, and turn any failure to read it into an InputError that names it."""
    try:
        with (
            # Given a path, Pillow would memory-map a gray TIFF and rotate it wrongly.
            open(path, "rb") as file,
            # Model code often turns this on, which would let a truncated file be read.
            patched(ImageFile, "LOAD_TRUNCATED_IMAGES", False),
            # An editor's history in XMP can exceed 1 MB. The limit on all text still stops a bomb.
            patched(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),
            warnings.catch_warnings(),
        ):
            # Pillow warns of odd tags, and of its own size limit, which MAX_PIXELS replaces.
            warnings.filterwarnings("ignore", module="PIL")
            yield file
    except MemoryError:
        raise
    except OtherSamples as error:
        raise OtherSamples(f"{path} cannot be read: {error}") from None
    except Exception as error:  # on a damaged file, the decoders raise errors of any kind
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        if isinstance(error, Image.DecompressionBombError):
            cause = _TOO_LARGE
        elif isinstance(error, FileNotFoundError) and os.path.islink(path):
            cause = f"it is a link to {os.readlink(path)}, which is not there"
        raise InputError(f"{path} cannot be read: {cause}") from None


def identified(file: IO[bytes]) -> Image.Image:
    """Open a file with Pillow, or raise an error that says why it is no photo that Pillow reads."""
    try:
        image = Image.open(file)
    except Image.UnidentifiedImageError:
        bands.check_photo(file)
        raise ValueError(_why_unknown(file)) from None
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        is_signed = np.max(image.tag_v2.get(Tag.SampleFormat, 1)) > 1 or image.mode == "I"
        if is_signed or image.is_animated or Tag.ExtraSamples in image.tag_v2:
            bands.check_photo(file)  # which imports a slow library
    return image


def _why_unknown(file: IO[bytes]) -> str:
    if bands.is_tiff(file):
        (tags := Image.Exif()).load_from_fp(file)
        if channels := tags.get(Tag.SamplesPerPixel):
            found = f"Pillow has no mode for this TIFF of {channels} channels"
            return f"{found}. Use PNG. If they are bands: {refusals.cure(channels)}"
    return "it is damaged, or no image that Pillow knows" if bands.start_of(file) else "it is empty"
