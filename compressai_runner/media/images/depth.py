"""Scales samples of over 8 bits to `round(255 * sample / white)`, in every file format.

Pillow keeps only the high byte of 16-bit colour, so imagecodecs and tifffile read those samples.
None of the three tells a file's depth without decoding it, so that is looked up in its header.
"""

import re
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from compressai_runner.media.images import bands, refusals

_CURE = "Save it as a PNG of 8 or 16 bits, or keep its samples with task.channels and task.peak"
_NO_WHITE = f"its samples are floats, signed or of 32 bits, so white is unknown. {_CURE}"
# Each pattern captures the byte that holds the depth.
_DEPTH = {"PNG": rb"IHDR.{8}(.)", "JPEG2000": rb"\xff\x4f\xff\x51.{38}(.)", "AVIF": rb"av1C..(.)"}


def white_of(image: Any) -> int:
    """Return the sample value of white, at least 255. Call it before Pillow loads the image."""
    if image.format == "TIFF":
        bits = int(np.max((tags := image.tag_v2).get(Tag.BitsPerSample, 1)))
        if np.max(tags.get(Tag.SampleFormat, 1)) > 1 or bits > 16:
            raise ValueError(_NO_WHITE)
        if bits > 8 and _in_planes(tags) and tags.get(Tag.Compression, 1) == 1:
            raise ValueError(f"Pillow misreads a TIFF of uncompressed 16-bit planes. {_CURE}")
        return 2 ** max(bits, 8) - 1
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError(_NO_WHITE)
    file = getattr(image, "fp", None)
    if image.format == "PPM" and (header := bands.PPM_HEADER.match(bands.start_of(file))):
        return max(255, int(header["white"]))
    bits = 16 if image.mode.startswith("I") else 8
    pattern, size = _DEPTH.get(image.format), 32 if image.format == "PNG" else 2**16
    if pattern and (found := re.search(pattern, bands.start_of(file, size), re.DOTALL)):
        byte = ord(found[1])
        avif = (12 if byte & 0x20 else 10) if byte & 0x40 else 8
        bits = {"PNG": byte, "JPEG2000": (byte & 0x7F) + 1, "AVIF": avif}[image.format]
    if image.format == "JPEG2000" and bits > 8 and not image.mode.startswith("I"):
        raise ValueError(f"Pillow misreads a JPEG 2000 of {bits}-bit colour. {_CURE}")
    return 2 ** min(max(bits, 8), 16) - 1


def to_eight_bits(image: Any, white: int, tiff_turn: Image.Transpose | None) -> Image.Image:
    """Scale an image whose `white` is over 255. Pillow turns a TIFF by `tiff_turn` on loading."""
    mode = "L" if image.mode.startswith("I") else image.mode
    if image.format == "PPM" and (binary := bands.binary_ppm(image)) is not None:
        samples: Any = binary  # Pillow would decode these in a Python loop, which takes seconds
    elif mode == "L":
        samples = np.asarray(image)[..., None]
        if image.format in ("PPM", "JPEG2000"):  # Pillow stretches or shifts these to 16 bits
            white = 65535 if image.format == "PPM" else white << 16 - white.bit_length()
        if image.format == "TIFF" and image.tag_v2.get(Tag.PhotometricInterpretation) == 0:
            samples = white - samples
    elif (colours := _colour_samples(image, tiff_turn)) is not None:
        samples, mode = colours, "LA" if colours.shape[2] == 2 else mode
    else:
        return image
    count = 1 if mode in ("L", "LA") else 3
    stored = samples.shape[2] if image.format == "TIFF" else count  # its alpha may be a band
    refusals.check_precision(samples[..., :count], white, stored)
    table = (np.arange(65536).clip(max=white) * 510 + white) // (2 * white)
    return Image.frombytes(mode, samples.shape[1::-1], table.astype(np.uint8)[samples].tobytes())


def _colour_samples(image: Any, tiff_turn: Image.Transpose | None) -> np.ndarray | None:
    """Read the 16-bit samples of a PNG or TIFF, or return None to keep Pillow's 8 bits."""
    tags = getattr(image, "tag_v2", {})
    if _in_planes(tags) or tags.get(Tag.ExtraSamples) == (1,):  # 1 is premultiplied alpha
        return None  # recorded results depend on these two kinds keeping their high byte
    if image.format not in ("PNG", "TIFF") or image.fp is None:
        return None
    try:
        if image.format == "PNG":
            samples = bands.decoded(image.fp)
        else:
            with bands.tiff_file(image.fp) as tiff:
                samples = tiff.asarray(key=image.tell())
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"it is damaged or truncated ({error}). Copy or save it again") from None
    high = np.asarray(image)  # Pillow refuses damage that tifffile fills with zeros
    samples = samples[..., : high.shape[2]]
    if tiff_turn is not None:
        planes = np.moveaxis(samples, 2, 0)
        samples = np.dstack([np.array(Image.fromarray(p).transpose(tiff_turn)) for p in planes])
    # They differ if a Dataset has edited the image in place, or moved to a PNG's later frame.
    return samples if np.array_equal(samples >> 8, high[..., -samples.shape[2] :]) else None


def _in_planes(tags: Any) -> bool:
    return tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1
