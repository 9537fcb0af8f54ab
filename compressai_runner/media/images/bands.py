"""Reads images whose samples must stay as they are: any number of bands, of any type.

PNG, TIFF, JPEG 2000 and `.npy` are read here. Nothing is turned, scaled or converted.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import TiffImagePlugin
from torch import Tensor

from compressai_runner.media.images.refusals import OtherSamples, cure
from compressai_runner.media.samples import SampleFormat
from compressai_runner.support.patching import patched

_NPY, _PNG = b"\x93NUMPY", b"\x89PNG"
_JPEG_2000 = b"\x00\x00\x00\x0cjP", b"\xff\x4f\xff\x51"
_PALETTE, _HAS_ALPHA = 3, 4  # a TIFF's photometric tag; a bit of a PNG's colour type


def is_array(file: IO[bytes]) -> bool:
    """Return whether a file is a `.npy`."""
    return _start(file).startswith(_NPY)


def is_stack(file: IO[bytes]) -> bool:
    """Return whether a file is a `.npy` or a TIFF, whose size Pillow may not be able to tell."""
    return is_array(file) or _start(file)[:4] in TiffImagePlugin.PREFIXES


def size_of_stack(file: IO[bytes], channels: int) -> tuple[int, int, int]:
    """Return the bands, the height and the width of a `.npy` or a TIFF, from its header."""
    if is_array(file):
        shape, axes = np.load(Path(file.name), mmap_mode="r").shape, ""
    else:
        with _tiff(file) as parts:
            shape, axes = (len(parts), *parts[0].shape), _axes(parts)
    return _bands_first(np.broadcast_to(0, shape), axes, channels).shape  # type: ignore[return-value]


def read_bands(file: IO[bytes], channels: int) -> np.ndarray | None:
    """Return a file's samples as (bands, height, width), or None if it is of another format."""
    import imagecodecs

    start = _start(file)
    if is_array(file):
        return _bands_first(np.load(Path(file.name), mmap_mode="r"), "", channels)
    if is_stack(file):
        with _tiff(file) as parts:
            arrays = [part.asarray() for part in parts]
            whole = np.stack(arrays) if len(arrays) > 1 else arrays[0][None]
            return _bands_first(whole, _axes(parts), channels)
    if not start.startswith((_PNG, *_JPEG_2000)):
        return None
    decode: Any = imagecodecs.png_decode if start.startswith(_PNG) else imagecodecs.jpeg2k_decode
    with patched(logging.getLogger("imagecodecs"), "disabled", True):  # it warns of interlacing
        bands = np.moveaxis(np.atleast_3d(decode(file.read())), 2, 0)
    # libpng makes a band of the one value that is marked as transparent.
    is_added = start.startswith(_PNG) and len(bands) in (2, 4) and not start[25] & _HAS_ALPHA
    return bands[:-1] if is_added else bands


def as_pixels(bands: np.ndarray, samples: SampleFormat) -> Tensor:
    """Convert a file's samples to pixels of this format, or raise OtherSamples if any would change.

    Only bands that hold nothing are dropped: an opaque alpha band, and the copies of a gray one.
    """
    if bands.dtype.kind not in "uif":
        raise ValueError(f"its samples are of the type {bands.dtype}. Save whole numbers or floats")
    is_whole = bands.dtype.kind != "f"
    has_spare = len(bands) in (2, 4) and len(bands) > samples.channels
    if is_whole and has_spare and (bands[-1] == np.iinfo(bands.dtype).max).all():
        bands = bands[:-1]
    if (len(bands), samples.channels) == (3, 1) and (bands == bands[0]).all():
        bands = bands[:1]
    check_count(len(bands), samples)
    least, most = bands.min().item(), bands.max().item()
    if not math.isfinite(least + most):
        raise ValueError("some of its samples are NaN or infinite. Fill them with a value in range")
    # float32 cannot hold a limit such as 0.1, so it is compared as the file would have rounded it.
    low, high = samples.span if is_whole else np.array(samples.span).astype(bands.dtype).tolist()
    if least < low or most > high:
        found = "its samples go from {:g} to {:g}, beyond {} to {}".format(
            least, most, *samples.span
        )
        wanted = (
            "a range that holds them" if least < 0 or not is_whole else "a peak that holds them"
        )
        raise OtherSamples(f"{found}. {cure(peak=wanted)}")
    if not (is_whole or samples.is_float) and any((band % 1).any() for band in bands):
        wanted = f"a range with decimal points, such as [{float(low)}, {float(high)}]"
        raise OtherSamples(f"its samples have fractions, which would be lost. {cure(peak=wanted)}")
    if bands.dtype.itemsize == 1 and high > 255:  # its PSNR would be far too high
        found = f"it has 8 bits, and samples up to {high} are expected"
        raise OtherSamples(f"{found}. Use the original file. Or else: {cure(peak='255')}")
    return samples.from_stored(bands)


def check_count(bands: int, samples: SampleFormat) -> None:
    """Raise OtherSamples unless the format has this many channels."""
    if bands != samples.channels:
        found = f"it has {bands} band{'s' * (bands > 1)}, and not {samples.channels}"
        raise OtherSamples(f"{found}. {cure(bands)}")


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    return start


@contextlib.contextmanager
def _tiff(file: IO[bytes]) -> Iterator[list[Any]]:
    """Give a TIFF's first series and those like it, as when its bands were saved one by one."""
    import tifffile

    size = file.seek(0, 2)
    file.seek(0)
    with patched(logging.getLogger("tifffile"), "disabled", True), tifffile.TiffFile(file) as tiff:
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
                raise ValueError("it is truncated. Copy or save it again")
        yield parts


def _axes(parts: list[Any]) -> str:
    """Name the axes of the stacked series. An array that tifffile saved unlabelled has none."""
    axes = parts[0].axes
    return "" if "Q" in axes and len(parts) == 1 else f"I{axes}"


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
    first, _, last = array.shape
    if first == last == channels > 1:
        raise ValueError(
            f"its shape {array.shape} does not tell whether the bands come first or last. Save it "
            "as a TIFF, with tifffile.imwrite(..., photometric='minisblack', planarconfig=...)"
        )
    is_first = first == channels or (last != channels and first < last)
    return array if is_first else np.moveaxis(array, 2, 0)
