"""Packs and unpacks the file that a learned codec writes. See docs/reference/formats.md."""

import io
import zlib
from dataclasses import dataclass, field, replace
from typing import IO, Any

import msgpack
import numpy as np
from torch import Tensor

from compressai_runner.codecs.codec import UndecodableError, WrongOutputError
from compressai_runner.media.images.reading import MAX_PIXELS
from compressai_runner.media.images.sidecar import Sidecar
from compressai_runner.media.padding import MAX_LEAST, MODES, SIDES, Padding
from compressai_runner.support.errors import from_newer_release

VERSION = 3
# The version of a clip, and of the wrapper around an image that has a sidecar.
_WHOLE_VERSION = 4
#: The ending that coded files get in a folder, and by which `decode` finds them there.
SUFFIX = ".bin"
MODEL_BYTES, SYMBOL_BYTES = 2, 3
#: The shifts of the boundaries that a file can state. See `coding/margin.py`.
SHIFTS = range(64)
DAMAGED = "it is cut or altered, or `encode` did not write it. Get a whole copy."
INVALID = "its header is not valid. Get a whole copy."

# The first byte holds the version, and these flags.
_HAS_NOTES, _FLOAT64, _FRONTS, _CLIP = 0x80, 0x40, 0x20, 0x10
#: The first byte of a coded clip, which `clip_file.py` lays out.
CLIP_BYTE = bytes([_WHOLE_VERSION | _CLIP])
_STRINGS, _SHAPE, _EXTRAS, _LEVEL, _PADDING, _SHIFT = range(6)


@dataclass(frozen=True)
class Scheme:
    """How a file's strings were made. The default is the model's own way."""

    #: Whether all but the transforms ran in float64, and with which of `SHIFTS`.
    float64: bool = False
    shift: int = 0
    #: Whether the symbols of a serial loop are in the order of `wavefront.py`.
    fronts: bool = False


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
    scheme: Scheme = Scheme()
    #: What `with_sidecar` added to the file. `pack` leaves it out.
    sidecar: bytes = b""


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
    optional = {
        _SHAPE: stream.shape,
        _EXTRAS: stream.extras or None,
        _LEVEL: stream.level,
        _PADDING: stream.padding,
        _SHIFT: stream.scheme.shift or None,
    }
    notes |= {key: note for key, note in optional.items() if note is not None}
    parts = [stream.model_id, stream.symbol_check, varint(stream.width), varint(stream.height)]
    if notes:
        packed = msgpack.packb(notes, default=_number)
        parts += [varint(len(packed)), packed]
    parts += [varint(len(strings)), *(varint(len(s)) for s in strings[:-1]), *strings]
    flags = {_HAS_NOTES: notes, _FLOAT64: stream.scheme.float64, _FRONTS: stream.scheme.fronts}
    return _sealed(VERSION + sum(flag for flag in flags if flags[flag]), b"".join(parts))


def with_sidecar(data: bytes, sidecar: bytes) -> bytes:
    """Wrap a coded image in a file that holds its packed sidecar too, unless that is empty."""
    return _sealed(_WHOLE_VERSION, varint(len(sidecar)) + sidecar + data) if sidecar else data


def require_kind(first: int, is_clip: bool) -> None:
    """Raise UndecodableError unless an intact file's first byte is that of a clip, or an image."""
    holds_clip = first in (CLIP_BYTE[0], 3 | _CLIP)
    holds_image = first & ~_HAS_NOTES == 2 or first & ~(_HAS_NOTES | _FLOAT64 | _FRONTS) == VERSION
    has_sidecar = is_clip and first == _WHOLE_VERSION  # an image's reader has unwrapped it
    if not (holds_clip or holds_image or has_sidecar):
        raise UndecodableError(from_newer_release("it"))
    if holds_clip != is_clip:
        held = "video" if holds_clip else "an image"
        raise UndecodableError(f"it holds {held}. Use the bundle that encoded it.")


def _sealed(first: int, body: bytes) -> bytes:
    return bytes([first]) + zlib.crc32(bytes([first]) + body).to_bytes(4, "big") + body


def is_intact(file: IO[bytes]) -> bool:
    """Return whether the checksum of a coded image or clip matches the rest of its bytes."""
    file.seek(0)
    start = file.read(5)
    crc = zlib.crc32(start[:1])
    while piece := file.read(2**20):
        crc = zlib.crc32(piece, crc)
    return start[1:] == crc.to_bytes(4, "big")


def unpack(data: bytes) -> CodedImage:
    """Parse a coded file, or raise UndecodableError if `pack` could not have written it."""
    if data[:1] != bytes([_WHOLE_VERSION]):
        return _unpack_bare(data)
    if not is_intact(file := io.BytesIO(data)):
        raise UndecodableError(DAMAGED)
    file.seek(5)
    try:
        sidecar = _take(file, read_varint(file))
    except ValueError:
        raise UndecodableError(INVALID) from None
    return replace(_unpack_bare(file.read()), sidecar=sidecar)


def sidecar_of(stream: CodedImage) -> Sidecar:
    """Return what a coded file holds beside the pixels, or raise UndecodableError."""
    try:
        return Sidecar.unpack(stream.sidecar, stream.width, stream.height)
    except ValueError:
        raise UndecodableError(INVALID) from None


def _unpack_bare(data: bytes) -> CodedImage:
    if is_intact(io.BytesIO(data)):
        require_kind(data[0], is_clip=False)
    elif data[:2] not in (b"\x01\x94", b"\x01\x95"):  # version 1 has no checksum
        raise UndecodableError(DAMAGED)
    try:
        stream = _version_1(data) if data[0] == 1 else _since_version_2(data)
        sides = (stream.width, stream.height)
        if not all(type(n) is int and n > 0 for n in sides) or not isinstance(stream.extras, dict):
            raise ValueError
        if stream.level is not None and type(stream.level) not in (int, float):
            raise ValueError
        numbers = *((0, 0, 0) if stream.padding is None else stream.padding), stream.scheme.shift
        limits = zip(numbers, (len(SIDES), len(MODES), MAX_LEAST + 1, len(SHIFTS)), strict=True)
        if not all(type(n) is int and 0 <= n < limit for n, limit in limits):
            raise ValueError
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException):
        raise UndecodableError(INVALID) from None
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


def _since_version_2(data: bytes) -> CodedImage:
    file = io.BytesIO(data[5:])
    checks = _take(file, MODEL_BYTES), _take(file, SYMBOL_BYTES)
    width, height = read_varint(file), read_varint(file)
    notes = dict(_from_msgpack(_take(file, read_varint(file)))) if data[0] & _HAS_NOTES else {}
    if (count := read_varint(file)) > 2**16:
        raise ValueError
    lengths = [read_varint(file) for _ in range(count - 1)]
    strings = [[_take(file, length)] for length in lengths]
    if count:
        strings.append([file.read()])
    strings = _as_lists(notes.get(_STRINGS, strings))
    shape, extras, level = notes.get(_SHAPE), notes.get(_EXTRAS, {}), notes.get(_LEVEL)
    scheme = Scheme(bool(data[0] & _FLOAT64), notes.get(_SHIFT, 0), bool(data[0] & _FRONTS))
    padding = notes.get(_PADDING)
    return CodedImage(width, height, strings, shape, extras, *checks, level, padding, scheme)


def varint(number: int) -> bytes:
    """Write a number as an unsigned LEB128."""
    low, high = number & 0x7F, number >> 7
    return bytes([low | 0x80]) + varint(high) if high else bytes([low])


def read_varint(file: IO[bytes]) -> int:
    """Read what `varint` wrote, or raise ValueError."""
    number = 0
    for shift in range(0, 35, 7):
        byte = _take(file, 1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError


def _take(file: IO[bytes], count: int) -> bytes:
    if len(taken := file.read(count)) < count:
        raise ValueError
    return taken


def _from_msgpack(data: bytes) -> Any:
    return msgpack.unpackb(data, use_list=False, strict_map_key=False)


def _as_lists(value: Any) -> Any:
    # CompressAI's decoders assert that `strings` is a list, and add tuples to `shape`.
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def _number(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, Tensor) and value.ndim == 0):
        return value.item()
    raise WrongOutputError(
        f"compress() gives the decoder a {type(value).__name__}, whose bits cannot be counted. "
        "Pass bytes, numbers, and lists or dicts of them."
    )
