"""Reads compressed video, such as `.mp4` and `.mkv`, through PyAV. It holds one frame at a time."""

import contextlib
import hashlib
import itertools
import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compressai_runner.media.clips import pyav
from compressai_runner.media.clips.formats import DEPTHS, ClipFormat, ColourRange, layout_tag
from compressai_runner.media.clips.reading import Clip, Planes, bytes_of, reading, stamp_of
from compressai_runner.support.errors import InputError

# FFmpeg goes by a file's content, and would follow a playlist to other files and to the network.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,mxf,flv,asf,ogg,nut,ivf,h264,hevc"
# By their numbers in ITU-T H.273. A YUV frame of 0, 2 or 3 states none.
_MATRICES = {1: "bt709", 5: "bt601", 6: "bt601", 9: "bt2020", 0: None, 2: None, 3: None}
_RANGES: dict[int, ColourRange] = {1: "limited", 2: "full"}
# A file's stated duration may cover a sound's lead-in too.
_SPARE_SECONDS = 0.1


class Turn(NamedTuple):
    """What sets a stored frame upright: a transposition, and then flips of these axes."""

    transposes: bool = False
    flips: tuple[int, ...] = ()


@dataclass(frozen=True)
class CodedClip(Clip):
    """A clip whose frames are decoded on demand: upright, in the order shown, and each once."""

    turn: Turn
    #: Each frame's timestamp, if it has one, and its checksum.
    marks: tuple[tuple[int | None, int], ...]

    def frames(self, start: int = 0, stop: int | None = None) -> Iterator[Planes]:
        start, stop, _ = slice(start, stop).indices(self.length)
        with reading(self.path):
            self.check_unchanged()
            for planes in itertools.islice(self._after_seeking(start), stop - start):
                yield planes
                start += 1
            if start < stop:
                with _video(self.path) as stream:
                    for frame in itertools.islice(stream.container.decode(stream), start, stop):
                        self.check_unchanged()
                        yield _planes(frame, self.form, self.turn)

    def _after_seeking(self, start: int) -> Iterator[Planes]:
        """Yield frames while they are the right ones. Not every file allows an exact seek."""
        if not start or (time := self.marks[start][0]) is None:
            return
        with contextlib.suppress(InputError), _video(self.path) as stream:
            stream.container.seek(time, stream=stream)
            frames = stream.container.decode(stream)
            wanted = itertools.dropwhile(lambda frame: (frame.pts or 0) < time, frames)
            for frame, (_, checksum) in zip(wanted, self.marks[start:], strict=False):
                planes = _planes(frame, self.form, self.turn)
                if zlib.crc32(bytes_of(planes, self.form)) != checksum:
                    return
                yield planes


def open_coded(path: Path, name: str) -> CodedClip:
    """Check and describe a clip. It decodes the whole file, to find any fault before the work."""
    with reading(path):
        stamp = stamp_of(path)
        with _video(path) as stream:
            frames = _checked_frames(stream)
            if (first := next(frames, None)) is None:
                raise InputError("it holds no frames. Remove it")
            turn, marks = _turn_of(first), list[tuple[int | None, int]]()
            form, notes = _form_of(first, stream, turn)
            content = hashlib.sha256(f"{form} {form.rate}".encode())
            for frame in itertools.chain([first], frames):
                if _layout(frame) != _layout(first):
                    raise InputError(
                        f"it changes from {_layout(first)} to {_layout(frame)} at frame "
                        f"{len(marks) + 1:,}. Cut it into clips of one size and format"
                    )
                content.update(data := bytes_of(_planes(frame, form, turn), form))
                marks.append((frame.pts, zlib.crc32(data)))
            times = [time * stream.time_base for time, _ in marks if time is not None]
            if len(times) == len(marks) and (rate := _mean_rate(times, form.rate)):
                form = replace(form, rate=rate)
                notes.append("its frame rate varies, and is taken at its mean")
    digest = content.hexdigest()[:16]
    return CodedClip(path, name, form, len(marks), digest, (*notes,), stamp, turn, (*marks,))


@contextlib.contextmanager
def _video(path: Path) -> Iterator[Any]:
    """Open a file's main video stream, and raise FFmpeg's errors as InputError."""
    av, allowed = pyav.module(f"{path.suffix} video"), {"format_whitelist": _FORMATS}
    try:
        # A relative name with a colon would be taken for a protocol.
        file = av.open(os.path.abspath(path), container_options=allowed, metadata_errors="ignore")
        with file:
            stream = file.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError("it holds no video that FFmpeg can decode. Convert or remove it")
            stream.codec_context.thread_count = 1
            yield stream
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise
        raise InputError(f"it is cut or damaged ({error.strerror}). Get a whole copy") from None


def _checked_frames(stream: Any) -> Iterator[Any]:
    """Yield all frames. FFmpeg by itself hides damage, and takes a cut for the file's end."""
    stream.codec_context.options = {"err_detect": "crccheck+explode"}
    end = 0.0
    for packet in stream.container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            frames = packet.decode()
            if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                raise InputError(f"it is cut or damaged near {end:.1f} s. Get a whole copy")
            yield from frames
    stated = (stream.container.duration or 0) / 1e6
    if 0 < end < stated - _SPARE_SECONDS - 1 / (stream.average_rate or 1):
        raise InputError(f"it is cut, at {end:.1f} of its {stated:.1f} s. Get a whole copy")


def _layout(frame: Any) -> str:
    return f"{frame.width}x{frame.height} {frame.format.name}"


def _turn_of(frame: Any) -> Turn:
    """Read the display matrix, which takes (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return Turn()
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    transposes = abs(b) > abs(a)
    signs = (b, c) if transposes else (d, a)
    return Turn(transposes, tuple(axis for axis, sign in enumerate(signs) if sign < 0))


def _form_of(frame: Any, stream: Any, turn: Turn) -> tuple[ClipFormat, list[str]]:
    """Return the nearest format that holds a frame upright, and notes on what reading changes."""
    size = (frame.height, frame.width) if turn.transposes else (frame.width, frame.height)
    stored, rate, notes = frame.format, stream.average_rate or stream.guessed_rate or None, []
    bits = stored.components[0].bits
    if stored.is_rgb or stored.has_palette:
        form = ClipFormat(*size, "444", 10, rate, is_from_rgb=True)
        if bits > 8 or any(part.is_alpha for part in stored.components):
            notes.append(f"{stored.name} converted to 8-bit RGB")
    else:
        depth = next((depth for depth in DEPTHS if depth >= bits), DEPTHS[-1])
        chroma = _chroma_of(stored, turn)
        # As FFmpeg reads a file that states no range.
        stated = _RANGES.get(frame.color_range, "full" if chroma == "400" else "limited")
        matrix = None if chroma == "400" else _matrix_of(frame, notes)
        form = ClipFormat(*size, chroma, depth, rate, stated_range=stated, stated_matrix=matrix)
        if not _is_in(frame, form):
            notes.append(f"{stored.name} converted to {pyav.pixel_format(form)}")
    if turn != Turn():
        notes.append("turned upright by its display matrix")
    if frame.interlaced_frame:
        notes.append("interlaced, so each pair of fields is one frame")
    if sum(each.disposition.name != "attached_pic" for each in stream.container.streams.video) > 1:
        notes.append(f"only stream {stream.index} of its video streams is read")
    tags = ["I?" if frame.interlaced_frame else "Ip", layout_tag(form)]
    if aspect := stream.sample_aspect_ratio:
        tags.append(
            "A{}:{}".format(*(1 / aspect if turn.transposes else aspect).as_integer_ratio())
        )
    return replace(form, tags=(*tags,)), notes


def _chroma_of(stored: Any, turn: Turn) -> str:
    if len(stored.components) < 3:
        return "400"
    is_narrow, is_low = stored.chroma_width(64) < 64, stored.chroma_height(64) < 64
    if is_narrow and is_low:
        return "420"
    return "422" if is_narrow and not turn.transposes else "444"


def _matrix_of(frame: Any, notes: list[str]) -> str:
    if frame.colorspace not in _MATRICES:
        raise InputError("its colour matrix is not BT.601, BT.709 or BT.2020. Convert it to one")
    if matrix := _MATRICES[frame.colorspace]:
        return matrix
    matrix = "bt709" if frame.width >= 1280 or frame.height > 576 else "bt601"
    notes.append(f"it states no colour matrix, and {matrix} is usual at its size")
    return matrix


def _mean_rate(times: list[Fraction], stated: Fraction | None) -> Fraction | None:
    """Return the rate that the timestamps give, if the stated one is a frame or more away."""
    steps, seconds = len(times) - 1, max(times) - min(times)
    if not seconds or (stated and abs(seconds * stated - steps) < 1):
        return None
    return (steps / seconds).limit_denominator(1001)


def _is_in(frame: Any, form: ClipFormat) -> bool:
    return frame.format.name.replace("yuvj", "yuv") == pyav.pixel_format(form)


def _planes(frame: Any, form: ClipFormat, turn: Turn) -> Planes:
    if form.is_from_rgb:
        planes = tuple(torch.from_numpy(frame.to_ndarray(format="rgb24").copy()).permute(2, 0, 1))
    else:
        fitting = frame if _is_in(frame, form) else frame.reformat(format=pyav.pixel_format(form))
        planes = pyav.planes_of(fitting, form)
    if turn == Turn():
        return planes
    return tuple((p.T if turn.transposes else p).flip(turn.flips).contiguous() for p in planes)
