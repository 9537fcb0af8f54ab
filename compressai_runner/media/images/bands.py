"""Reads images whose samples must stay as they are: any number of bands, of any type.

PNG, TIFF, JPEG 2000, binary PGM and PPM, and `.npy` are read here. Nothing is turned or scaled.
"""

import contextlib
import logging
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin
from torch import Tensor

from compressai_runner.media.images.refusals import OtherSamples, check_white, cure, lost_bands
from compressai_runner.media.samples import SampleFormat
from compressai_runner.support.console import plural
from compressai_runner.support.patching import patched

PPM_HEADER = re.compile(rb"P(?P<kind>[2356])(?:(?:\s|#[^\r\n]*[\r\n])+(?P<white>\d+)){3}\s")
_NPY, _PNG = b"\x93NUMPY", b"\x89PNG"
_JPEG_2000 = b"\x00\x00\x00\x0cjP", b"\xff\x4f\xff\x51"
_SIZ = re.compile(rb"\xff\x4f\xff\x51.{4}(.{34})", re.DOTALL)  # its marker with the sizes
_PALETTE, _UNSPECIFIED = 3, 0  # in a TIFF's tags for the colours, and for further bands
_HAS_ALPHA = 4  # a bit of a PNG's colour type
_TRUNCATED = "it is truncated. Copy or save it again"


def is_array(file: IO[bytes]) -> bool:
    """Return whether a file is a `.npy`."""
    return start_of(file, 32).startswith(_NPY)


def shape_of(file: IO[bytes], channels: int = 0) -> tuple[int, ...] | None:
    """Return the bands, height and width in the header of a `.npy`, a TIFF or a JPEG 2000.

    Pillow cannot tell all of those. For any other format, the result is None.
    """
    if is_array(file):
        shape, axes = np.load(Path(file.name), mmap_mode="r").shape, ""
    elif is_tiff(file):
        with _tiff(file) as parts:
            shape, axes = (len(parts), *parts[0].shape), _axes(parts, channels)
    elif (start := start_of(file)).startswith(_JPEG_2000) and (found := _SIZ.search(start)):
        right, bottom, left, top, count = struct.unpack(">4I16xH", found[1])
        return count, bottom - top, right - left
    else:
        return None
    return _bands_first(np.broadcast_to(0, shape), axes, channels).shape


def check_photo(file: IO[bytes]) -> None:
    """Raise OtherSamples if a TIFF's or a JPEG 2000's header shows that it is no photo."""
    page = None
    try:
        count, *_ = shape_of(file) or (0,)
        if is_tiff(file):
            with _tiff(file) as parts:
                page = parts[0].keyframe
    except (ValueError, LookupError, ArithmeticError, TypeError, struct.error):
        return  # Pillow will say what is wrong, or read its first page
    if page is None:
        if count > 4:
            raise lost_bands(count, 16)
        return
    check_white(np.dtype(page.dtype or np.uint8), count)
    is_gray_stack = page.samplesperpixel == 1 < count and page.bitspersample > 1
    is_lost = is_gray_stack or len(page.extrasamples) > 1
    if page.extrasamples == (_UNSPECIFIED,):  # RGBX has such a band too, with one value in it
        is_lost = (stored := read_bands(file, count)) is not None and np.ptp(stored[-1]) > 0
    if is_lost:
        raise lost_bands(count, page.bitspersample)


def read_bands(file: IO[bytes], channels: int) -> np.ndarray | None:
    """Return a file's samples as (bands, height, width), or None if it is of another format."""
    start = start_of(file)
    if is_array(file):
        return _bands_first(np.load(Path(file.name), mmap_mode="r"), "", channels)
    if is_tiff(file):
        with _tiff(file) as parts:
            arrays = [part.asarray() for part in parts]
            whole = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
            return _bands_first(whole, _axes(parts, channels), channels)
    if start.startswith((b"P5", b"P6")):
        with Image.open(file) as image:
            stored = binary_ppm(image)
        return None if stored is None else np.moveaxis(stored, 2, 0)
    if not start.startswith((_PNG, *_JPEG_2000)):
        return None
    bands = np.moveaxis(decoded(file), 2, 0)
    # libpng makes a band of the one value that is marked as transparent.
    is_added = start.startswith(_PNG) and len(bands) in (2, 4) and not start[25] & _HAS_ALPHA
    return bands[:-1] if is_added else bands


def binary_ppm(image: Any) -> np.ndarray | None:
    """Return the samples of a binary PGM or PPM as (height, width, bands), or else None."""
    header = PPM_HEADER.match(data := start_of(image.fp, -1))
    if not header or header["kind"] not in b"56":
        return None
    shape = image.height, image.width, len(image.getbands())
    dtype = np.dtype(">u2" if int(header["white"]) > 255 else "u1")
    if len(data) - header.end() < math.prod(shape) * dtype.itemsize:
        raise ValueError(_TRUNCATED)
    return np.ndarray(shape, dtype, data, header.end())


def decoded(file: IO[bytes]) -> np.ndarray:
    """Return the samples of a PNG or a JPEG 2000, as (height, width, bands)."""
    import imagecodecs

    data = start_of(file, -1)
    decode: Any = imagecodecs.png_decode if data.startswith(_PNG) else imagecodecs.jpeg2k_decode
    with patched(logging.getLogger("imagecodecs"), "disabled", True):  # it warns of interlacing
        return np.atleast_3d(decode(data))


def as_pixels(bands: np.ndarray, samples: SampleFormat) -> Tensor:
    """Convert a file's samples to pixels of this format, or raise OtherSamples if any would change.

    Only bands that hold nothing are dropped: an opaque alpha band, and the copies of a gray one.
    """
    if bands.dtype.kind not in "uif":
        raise OtherSamples(
            f"its samples are of the type {bands.dtype}. Save whole numbers or floats"
        )
    is_whole = bands.dtype.kind != "f"
    has_spare = len(bands) in (2, 4) and len(bands) > samples.channels
    if is_whole and has_spare and (bands[-1] == np.iinfo(bands.dtype).max).all():
        bands = bands[:-1]
    if (len(bands), samples.channels) == (3, 1) and (bands == bands[0]).all():
        bands = bands[:1]
    check_count(len(bands), samples)
    least, most = bands.min().item(), bands.max().item()
    if not math.isfinite(least + most):
        raise OtherSamples(
            "some of its samples are NaN or infinite. Fill them with a value in range"
        )
    with np.errstate(over="ignore"):  # a limit such as 0.1 counts as the file would round it
        low, high = np.array(samples.span, np.float64 if is_whole else bands.dtype).tolist()
    if least < low or most > high:
        found = f"its samples go from {least:g} to {most:g}"
        found += f", beyond {samples.span[0]} to {samples.span[1]}"
        wanted = f"a {'range' if least < 0 or not is_whole else 'number'} that holds them"
        raise OtherSamples(f"{found}. If some mean no data, fill them. Else: {cure(peak=wanted)}")
    if not (is_whole or samples.is_float) and any((band % 1).any() for band in bands):
        own = [float(math.floor(least)), float(math.ceil(most))]
        wanted = f"the range of all your images, with decimal points; this one needs {own}"
        raise OtherSamples(f"its samples have fractions, which would be lost. {cure(peak=wanted)}")
    if bands.dtype.itemsize == 1 and high > 255:  # its PSNR would be far too high
        found = f"it has 8 bits, and samples up to {samples.span[1]} are expected"
        raise OtherSamples(f"{found}. Use the original file. Or else: {cure(peak='255')}")
    return samples.from_stored(bands)


def check_count(bands: int, samples: SampleFormat) -> None:
    """Raise OtherSamples unless the format has this many channels."""
    if bands != samples.channels:
        found = f"it has {plural(bands, 'band')}, and not {samples.channels}"
        raise OtherSamples(f"{found}. {cure(bands)}")


def start_of(file: IO[bytes] | None, count: int = 2**16) -> bytes:
    """Return a file's first bytes, or all with -1. A loaded Pillow image's `fp` is often None."""
    if file is None:
        return b""
    file.seek(0)
    start = file.read(count)
    file.seek(0)
    return start


def is_tiff(file: IO[bytes]) -> bool:
    return start_of(file, 32)[:4] in TiffImagePlugin.PREFIXES


@contextlib.contextmanager
def tiff_file(file: IO[bytes]) -> Iterator[Any]:
    """Open a TIFF with tifffile, whose warnings of odd tags are silenced."""
    import tifffile

    file.seek(0)
    with patched(logging.getLogger("tifffile"), "disabled", True), tifffile.TiffFile(file) as tiff:
        yield tiff


@contextlib.contextmanager
def _tiff(file: IO[bytes]) -> Iterator[list[Any]]:
    """Give a TIFF's first series and those like it, as when its bands were saved one by one."""
    size = file.seek(0, 2)
    with tiff_file(file) as tiff:
        if not tiff.series:
            raise ValueError("it is damaged or truncated. Copy or save it again")
        first = tiff.series[0]
        if first.keyframe.photometric == _PALETTE:
            raise ValueError("its samples are places in a palette. Save the values themselves")
        parts = [
            each for each in tiff.series if (each.shape, each.dtype) == (first.shape, first.dtype)
        ]
        for page in (page for part in parts for page in part):  # tifffile would fill in zeros
            if page is None or max(np.add(page.dataoffsets, page.databytecounts)) > size:
                raise ValueError(_TRUNCATED)
        yield parts


def _axes(parts: list[Any], channels: int) -> str:
    """Name the axes of the stacked series, unless tifffile saved an array without labels.

    Of (height, width, bands) it then makes a page for each row.
    """
    axes, pages = parts[0].axes, parts[0].shape[0]
    is_unlabelled = "Q" in axes or (axes == "IYX" and pages != channels)
    return "" if is_unlabelled and len(parts) == 1 else f"I{axes}"


def _bands_first(array: np.ndarray, axes: str, channels: int) -> np.ndarray:
    """Bring an array into the order (bands, height, width). Without `axes`, its shape must tell."""
    if axes:
        array = np.moveaxis(array, [axes.index("Y"), axes.index("X")], [-2, -1])
    while array.ndim > 3 and 1 in array.shape[:-2]:
        array = array.squeeze(array.shape.index(1))
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(
            f"it has the shape {array.shape}, and an image has a height, a width and bands. Save "
            "each image in a file of its own"
        )
    if axes or array.ndim == 2:
        return array if array.ndim == 3 else array[None]
    first, middle, last = array.shape
    if first == last == channels > 1:
        raise ValueError(
            f"its shape {array.shape} does not tell whether the bands come first or last. Save it "
            "as a TIFF, with tifffile.imwrite(..., photometric='minisblack', planarconfig=...)"
        )
    if channels in (first, last):
        is_first = first == channels
    else:  # a guess, for the message that asks for the key: images are often square
        is_first = first != middle and (middle == last or first < last)
    return array if is_first else np.moveaxis(array, 2, 0)
