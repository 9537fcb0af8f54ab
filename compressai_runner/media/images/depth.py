"""Scales samples of over 8 bits: `round(255 * sample / white)`, whatever the file's format.

Pillow has no such colour mode. Left alone, it clips gray, rounds PPM, truncates PNG and TIFF, and
turns the white of JPEG 2000 black. All here must run before it decodes, which forgets the depth.
"""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

# Pillow unpacks the high byte of each sample. Told of the other byte order, it unpacks the low one.
_OTHER_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}
_HEADER_BYTES = 2**16
_CURE = "Save it as a PNG of 8 or 16 bits"


def white_of(image: Any) -> int:
    """The largest sample, or 255 for 8 bits and fewer. Raises ValueError for a kind not read."""
    if image.format == "TIFF":
        return _tiff_white(image.tag_v2)
    if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise ValueError(f"its samples are floats or signed, so white is unknown. {_CURE}")
    if _is_pending(image):
        raw_mode, *rest = _arguments(image.tile[0])
        if image.format == "PPM" and rest:
            return max(255, rest[-1])
        if image.format == "JPEG2000":
            return _jpeg2000_white(image)
        if image.format == "AVIF":  # its library does the scaling
            flags = _header_byte(image, b"av1C", 6)
            return (4095 if flags & 0x20 else 1023) if flags & 0x40 else 255
        if image.format != "BMP" and ";16" in str(raw_mode):
            return 65535
    return 65535 if image.mode.startswith("I") else 255


def check_tiff_samples(tags: Mapping[int, Any]) -> None:
    if max(_each(tags, Tag.SampleFormat)) > 1 or max(_each(tags, Tag.BitsPerSample)) > 16:
        raise ValueError(
            f"its samples are floats, signed or of 32 bits, so white is unknown. {_CURE}"
        )


def to_eight_bits(image: Any, white: int) -> Image.Image:
    """Of an image whose `white` is over 255. Colours keep their mode, and gray becomes L or LA."""
    if not _is_pending(image) and not image.mode.startswith("I"):
        return image
    mode = "L" if image.mode.startswith("I") else image.mode
    if _is_pending(image) and image.tile[0].codec_name == "ppm":
        samples = _ppm_samples(image)
    elif mode == "L":
        samples = np.asarray(image)[..., None]
        if image.format in ("PPM", "JPEG2000"):  # stretched to 16 bits, and shifted there
            white = 65535 if image.format == "PPM" else white << 16 - white.bit_length()
        if image.format == "TIFF" and image.tag_v2.get(Tag.PhotometricInterpretation) == 0:
            samples = white - samples
    elif (low := _low_bytes(image)) is not None:
        high = np.asarray(image).astype(np.uint16)
        if low.shape[2] == 2:  # gray with alpha, which Pillow gives as RGBA
            high, mode = high[..., 2:], "LA"
        samples = high << 8 | low
    else:
        return image
    table = (np.arange(65536).clip(max=white) * 510 + white) // (2 * white)
    return Image.frombytes(
        mode, (samples.shape[1], samples.shape[0]), table.astype(np.uint8)[samples].tobytes()
    )


def _is_pending(image: Any) -> bool:
    return bool(getattr(image, "tile", None))


def _arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _each(tags: Mapping[int, Any], tag: int) -> tuple[int, ...]:
    value = tags.get(tag, 1)
    return value if isinstance(value, tuple) else (value,)


def _in_planes(tags: Mapping[int, Any]) -> bool:
    return tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1


def _tiff_white(tags: Mapping[int, Any]) -> int:
    check_tiff_samples(tags)
    bits = max(8, *_each(tags, Tag.BitsPerSample))
    if bits > 8 and _in_planes(tags) and tags.get(Tag.Compression, 1) == 1:
        raise ValueError(f"Pillow misreads a TIFF of uncompressed 16-bit planes. {_CURE}")
    return 2**bits - 1


def _jpeg2000_white(image: Any) -> int:
    bits = (_header_byte(image, b"\xff\x4f\xff\x51", 42) & 0x7F) + 1  # Ssiz, in the SIZ segment
    if image.mode.startswith("I"):
        return 2**bits - 1 if 8 < bits < 16 else 65535
    if bits > 8:
        raise ValueError(f"Pillow misreads a JPEG 2000 of {bits}-bit colour. {_CURE}")
    return 255


def _header_byte(image: Any, marker: bytes, distance: int) -> int:
    place = image.fp.tell()
    image.fp.seek(0)
    header = image.fp.read(_HEADER_BYTES)
    image.fp.seek(place)
    return header[header.index(marker) + distance] if marker in header[:-distance] else 0


def _ppm_samples(image: Any) -> np.ndarray:
    """Pillow would take them one by one in Python, for seconds a photo."""
    shape = image.height, image.width, len(image.getbands())
    image.fp.seek(image.tile[0].offset)
    data = image.fp.read(size := 2 * int(np.prod(shape)))
    if len(data) < size:
        raise ValueError("image file is truncated")
    return np.frombuffer(data, ">u2").reshape(shape)


def _low_bytes(image: Any) -> np.ndarray | None:
    """None where Pillow has done the scaling, or cannot be asked for them."""
    channels, _, order = str(_arguments(image.tile[0])[0]).partition(";")
    if order not in _OTHER_ORDER or channels == "RGBa":
        return None
    if image.format == "TIFF" and _in_planes(image.tag_v2):
        return None
    again: Any = Image.open(image.fp)
    again.seek(image.tell())
    # Gray with alpha has no other order, but its four bytes can pass for the channels of RGBA.
    raw_mode = "RGBA" if channels == "LA" else f"{channels};{_OTHER_ORDER[order]}"
    again.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in again.tile
    ]
    return np.asarray(again)[..., 1::2] if channels == "LA" else np.asarray(again)
