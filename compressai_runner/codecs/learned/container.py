"""Packs and unpacks the file that a learned codec writes. docs/bundles.md gives its layout."""

import io
import zlib
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from torch import Tensor

from compressai_runner.codecs.codec import UndecodableError, WrongOutputError
from compressai_runner.media.images.reading import MAX_PIXELS
from compressai_runner.media.padding import MAX_LEAST, MODES, SIDES, Padding
from compressai_runner.support.errors import from_newer_release

VERSION = 2
MODEL_BYTES, SYMBOL_BYTES = 2, 3

_HAS_NOTES = 0x80
_STRINGS, _SHAPE, _EXTRAS, _LEVEL, _PADDING = range(5)


@dataclass(frozen=True)
class CodedImage:
    """The content of a coded file: the model's strings, and what the decoder needs beside them.

    `shape` is None where the decoder can work it out from the size. `extras` are further arguments
    for the model's `decompress`.
    """

    width: int
    height: int
    strings: Any
    shape: Any = None
    extras: dict[str, Any] = field(default_factory=dict)
    #: These two are empty in a stream of version 1.
    model_id: bytes = bytes(MODEL_BYTES)
    symbol_check: bytes = bytes(SYMBOL_BYTES)
    #: The level at which a variable-rate codec coded the image.
    level: float | None = None
    #: What `padding_note` gave for the image.
    padding: tuple[int, int, int] | None = None


def padding_note(padding: Padding, height: int, width: int) -> tuple[int, int, int] | None:
    """Return the side, mode and least size, or None if the default pads this image alike."""
    size, plain = padding.size(height, width), Padding(padding.multiple).size(height, width)
    least = 0 if size == plain else padding.least or 0
    note = SIDES.index(padding.side), MODES.index(padding.mode), least
    return note if any(note) and size != (height, width) else None


def padding_of(stream: CodedImage, multiple: int) -> Padding:
    """Return the padding with which an image was coded."""
    side, mode, least = stream.padding or (0, 0, 0)
    return Padding(multiple, least or None, SIDES[side], MODES[mode])


def pack(stream: CodedImage) -> bytes:
    """Serialise a coded image as the bytes of its file, with a checksum."""
    usual = isinstance(stream.strings, list) and all(
        isinstance(item, list) and len(item) == 1 and isinstance(item[0], bytes)
        for item in stream.strings
    )
    strings = [item[0] for item in stream.strings] if usual else []
    notes = {} if usual else {_STRINGS: stream.strings}
    notes |= {} if stream.shape is None else {_SHAPE: stream.shape}
    notes |= {_EXTRAS: stream.extras} if stream.extras else {}
    notes |= {} if stream.level is None else {_LEVEL: stream.level}
    notes |= {} if stream.padding is None else {_PADDING: stream.padding}
    parts = [stream.model_id, stream.symbol_check, _varint(stream.width), _varint(stream.height)]
    if notes:
        packed = msgpack.packb(notes, default=_number)
        parts += [_varint(len(packed)), packed]
    parts += [_varint(len(strings)), *(_varint(len(s)) for s in strings[:-1]), *strings]
    first, body = bytes([VERSION | _HAS_NOTES if notes else VERSION]), b"".join(parts)
    return first + _checksum(first, body) + body


def is_intact(data: bytes) -> bool:
    """Return whether a file's checksum matches the rest of its bytes."""
    return data[1:5] == _checksum(data[:1], data[5:])


def unpack(data: bytes) -> CodedImage:
    """Parse a coded file, or raise UndecodableError if `pack` could not have written it."""
    if not is_intact(data) and data[:2] not in (b"\x01\x94", b"\x01\x95"):
        raise UndecodableError(
            "it is cut or altered, or `encode` did not write it. Get a whole copy."
        )
    if is_intact(data) and data[0] & ~_HAS_NOTES != VERSION:
        raise UndecodableError(from_newer_release("it"))
    try:
        stream = _version_1(data) if data[0] == 1 else _version_2(data)
        sides = (stream.width, stream.height)
        if not all(type(n) is int and n > 0 for n in sides) or not isinstance(stream.extras, dict):
            raise ValueError
        if stream.level is not None and type(stream.level) not in (int, float):
            raise ValueError
        limits = len(SIDES), len(MODES), MAX_LEAST + 1
        note = zip(stream.padding if stream.padding is not None else (0, 0, 0), limits, strict=True)
        if not all(type(n) is int and 0 <= n < limit for n, limit in note):
            raise ValueError
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException):
        raise UndecodableError("its header is not valid. Get a whole copy.") from None
    if stream.width * stream.height > MAX_PIXELS:
        raise UndecodableError(
            f"it claims {stream.width}x{stream.height} pixels, and the limit is {MAX_PIXELS:,}."
        )
    return stream


def strings_in(strings: Any) -> list[bytes]:
    """Return the entropy coder's byte strings as a flat list, however they are nested."""
    if isinstance(strings, bytes | bytearray):
        return [bytes(strings)]
    if isinstance(strings, dict):
        strings = list(strings.values())
    nested = strings if isinstance(strings, list | tuple) else ()
    return [string for item in nested for string in strings_in(item)]


def payload_bytes(strings: Any) -> int:
    """Return the total length of the strings, which is what CompressAI's `eval_model` counts."""
    return sum(map(len, strings_in(strings)))


def _version_1(data: bytes) -> CodedImage:
    width, height, strings, shape, *extras = _from_msgpack(data[1:])
    return CodedImage(width, height, _as_lists(strings), shape, dict(*extras), b"", b"")


def _version_2(data: bytes) -> CodedImage:
    file = io.BytesIO(data[5:])
    checks = _take(file, MODEL_BYTES), _take(file, SYMBOL_BYTES)
    width, height = _read_varint(file), _read_varint(file)
    notes = dict(_from_msgpack(_take(file, _read_varint(file)))) if data[0] & _HAS_NOTES else {}
    if (count := _read_varint(file)) > 2**16:
        raise ValueError
    lengths = [_read_varint(file) for _ in range(count - 1)]
    strings = [[_take(file, length)] for length in lengths] + ([[file.read()]] if count else [])
    strings = _as_lists(notes.get(_STRINGS, strings))
    shape, extras, level = notes.get(_SHAPE), notes.get(_EXTRAS, {}), notes.get(_LEVEL)
    return CodedImage(width, height, strings, shape, extras, *checks, level, notes.get(_PADDING))


def _checksum(first: bytes, body: bytes) -> bytes:
    return zlib.crc32(body, zlib.crc32(first)).to_bytes(4, "big")


def _varint(number: int) -> bytes:
    low, high = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + _varint(high) if high else bytes([low])


def _read_varint(file: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 35, 7):
        byte = _take(file, 1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError


def _take(file: io.BytesIO, count: int) -> bytes:
    if len(taken := file.read(count)) < count:
        raise ValueError
    return taken


def _from_msgpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False)


def _as_lists(value: Any) -> Any:
    # CompressAI's decoders assert that `strings` is a list, and add tuples to `shape`.
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def _number(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.ndim == 0):
        return value.item()
    raise WrongOutputError(
        f"compress() gives the decoder a {type(value).__name__}, whose bits cannot be counted. "
        "Pass bytes, numbers, and lists or dicts of them."
    )
