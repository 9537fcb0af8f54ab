"""Writes and reads a coded clip, a packet at a time. docs/reference/formats.md gives its layout."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from typing import IO

import msgpack

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.learned.formats import container
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.formats import (
    CHROMA_STEPS,
    ClipFormat,
    ColourRange,
    form_in_header,
    header_of,
)
from compressai_runner.media.clips.reading import MAX_LINE
from compressai_runner.media.clips.schedule import Group, Schedule
from compressai_runner.support.errors import InputError
from compressai_runner.support.ycbcr import MATRICES


@dataclass(frozen=True)
class Header:
    """What turns decoded frames back into the clip's planes."""

    form: ClipFormat
    matrix: str
    colour_range: ColourRange
    #: What `container.padding_note` gave for the frames.
    padding: tuple[int, int, int] | None
    schedule: Schedule

    @property
    def colour(self) -> Colour:
        return Colour(self.form, self.matrix, self.colour_range == "limited")


@contextlib.contextmanager
def writing(file: IO[bytes], header: Header) -> Iterator[Callable[[bytes], None]]:
    """Give a function that adds a packet to a new file. The checksum is filled in at the end."""
    form = header.form
    rate = form.rate and form.rate.as_integer_ratio()
    clip = form.width, form.height, "rgb" if form.is_from_rgb else form.chroma, form.depth, rate
    line = header_of(_stating(form, header.colour_range))
    crc = zlib.crc32(container.CLIP_BYTE)

    def write(packet: bytes) -> None:
        nonlocal crc
        record = container.varint(len(packet)) + packet
        crc = zlib.crc32(record, crc)
        file.write(record)

    file.write(container.CLIP_BYTE + bytes(4))
    colour = header.matrix, header.colour_range
    write(msgpack.packb([*clip, *colour, header.padding, line, astuple(header.schedule)]))
    yield write
    file.seek(1)
    file.write(crc.to_bytes(4, "big"))


def read(file: IO[bytes]) -> tuple[Header, Iterator[tuple[bytes, Group]]]:
    """Check a whole coded clip, and return its header, and each packet with its group."""
    if not container.is_intact(file):
        raise UndecodableError(container.DAMAGED)
    file.seek(0)
    container.require_kind(file.read(1)[0], is_clip=True)
    try:
        count = sum(1 for _ in _records(file)) - 1
        records = _records(file)
        fields = msgpack.unpackb(next(records, b""), use_list=False)
        width, height, chroma, depth, rate, matrix, colour_range, padding, *later = fields
        whole = all(type(n) is int and n > 0 for n in (width, height, depth, count, *(rate or ())))
        is_from_rgb, chroma = chroma == "rgb", "444" if chroma == "rgb" else chroma
        known = (
            chroma in CHROMA_STEPS and matrix in MATRICES and colour_range in ("full", "limited")
        )
        if not (whole and known):
            raise ValueError
        form = ClipFormat(width, height, chroma, depth, Fraction(*rate) if rate else None)
        # Version 3 has neither a header line nor a schedule.
        form = _with_tags(form, later[0]) if later else _stating(form, colour_range)
        schedule = _schedule(later[1], count) if later[1:] else Schedule(count)
        form = replace(form, is_from_rgb=is_from_rgb)
    except (ValueError, TypeError, InputError, msgpack.UnpackException):
        raise UndecodableError(container.INVALID) from None
    packets = zip(records, schedule, strict=True) if later[1:] else _frames_of_ssf(records)
    return Header(form, matrix, colour_range, padding, schedule), packets


def _schedule(numbers: tuple[int, ...], packets: int) -> Schedule:
    """Return a stored schedule, or raise ValueError unless it has a group for each packet."""
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError
    schedule = Schedule(*numbers)
    if sum(1 for _ in itertools.islice(schedule, packets + 1)) != packets:
        raise ValueError
    return schedule


def _frames_of_ssf(packets: Iterable[bytes]) -> Iterator[tuple[bytes, Group]]:
    """Tell the kind of each frame as version 3 did: an intra frame of ssf2020 has two strings."""
    for number, packet in enumerate(packets):
        yield packet, Group(number, 1, is_intra=len(container.unpack(packet).strings) == 2)


def _stating(form: ClipFormat, used: ColourRange) -> ClipFormat:
    """State a limited range. `full` may have been a guess, which a player would trust."""
    return replace(form, stated_range=form.stated_range or used) if used == "limited" else form


def _with_tags(form: ClipFormat, line: bytes) -> ClipFormat:
    """Return the format in a stored `.y4m` header, or raise ValueError if it is another clip's."""
    tagged = form_in_header(line[:MAX_LINE] + b"\n")
    if replace(tagged, stated_range=None, stated_matrix=None) != form:
        raise ValueError
    return tagged


def _records(file: IO[bytes]) -> Iterator[bytes]:
    end = file.seek(0, os.SEEK_END)
    file.seek(5)
    while file.tell() < end:
        if (length := container.read_varint(file)) > end - file.tell():
            raise ValueError
        yield file.read(length)
