"""Codes clips with outside programs. A whole clip is one packet, and its frames pass by files."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard.outside import OutsideCodec, read_raw, run, values_for
from compressai_runner.codecs.video import Decoder, Encoder, Packet, VideoCodec
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.clips.schedule import Group, Schedule
from compressai_runner.media.clips.writing import clip_writer
from compressai_runner.support.outputs import Output


class _Whole(Schedule):
    def __iter__(self) -> Iterator[Group]:
        yield Group(0, self.length)


class OutsideVideoCodec(VideoCodec):
    """Runs the commands of `outside` on a clip's own planes. They must keep to low delay."""

    codes_whole_clips = True
    worker_memory = OutsideCodec.worker_memory

    def __init__(self, outside: OutsideCodec) -> None:
        self.outside, self.origin = outside.for_clips(), outside.origin
        self.bitstream_suffix = outside.suffix

    def schedule(self, length: int) -> Schedule:
        return _Whole(length)

    def check_form(self, form: ClipFormat) -> None:
        self.outside.check_clip(form, self.medium.settings.intra_period)

    def encoder(self, form: ClipFormat) -> Encoder:
        self.check_form(form)
        outside, plain = self.outside, _plain(form)

        def encode(frames: Iterable[Planes], group: Group) -> Packet:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder, outside.raw.file("input", **values_for(plain)))
                with clip_writer(Output(source, force=True), plain) as write:
                    for planes in frames:
                        write(planes)
                coded = Path(folder, outside.bitstream_name)
                values = outside.values(plain, group.length, self.medium.settings.intra_period)
                run(outside.encoding, coded, input=source, bitstream=coded, **values)
                return Packet(coded.read_bytes(), intra=None)

        return encode

    def decoder(self, form: ClipFormat) -> Decoder:
        outside, plain = self.outside, _plain(form)

        def decoded(data: bytes, count: int) -> Iterator[Planes]:
            with tempfile.TemporaryDirectory() as folder:
                coded = Path(folder, outside.bitstream_name)
                coded.write_bytes(data)
                output = Path(folder, outside.raw.file("output", **values_for(plain)))
                run(outside.decoding, output, bitstream=coded, output=output, **values_for(plain))
                with outside.reading(output, f"{count} frames of {plain}"):
                    clip = read_raw(output, plain, count)
                yield from clip.frames()

        def decode(data: bytes, group: Group) -> Iterator[Planes]:
            frames = decoded(data, group.length)
            return itertools.chain([next(frames)], frames)  # so the program runs now, and is timed

        return decode

    def describe(self) -> dict[str, Any]:
        keys = "codec", "setting", "encode", "decode", "format", "digest"
        return super().describe() | {key: self.outside.describe()[key] for key in keys}

    def identity(self) -> str:
        return str(self.describe())


def for_clips(codecs: Sequence[Codec]) -> list[Codec]:
    """Return the codecs, with each outside encoder made one of clips."""
    return [OutsideVideoCodec(each) if isinstance(each, OutsideCodec) else each for each in codecs]


def _plain(form: ClipFormat) -> ClipFormat:
    """Drop the tags, which not every encoder reads. FFmpeg too takes an unknown rate for 25."""
    return ClipFormat(form.width, form.height, form.chroma, form.depth, form.rate or Fraction(25))
