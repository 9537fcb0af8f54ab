"""The one reader of raw video, `.yuv` and `.y4m`. It holds one frame at a time."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from compressai_runner.media.clips.formats import ClipFormat, form_in_header, form_in_name
from compressai_runner.media.item import Item
from compressai_runner.support.errors import InputError

#: Y, U and V of one frame, as whole numbers.
Planes = tuple[Tensor, ...]

MAX_LINE = 4096


@dataclass(frozen=True)
class Clip(Item):
    """Describes a clip's file, and reads its frames on demand. `digest` covers all the frames."""

    noun = "clip"
    path: Path
    name: str
    form: ClipFormat
    length: int
    digest: str
    conversions: tuple[str, ...]
    stamp: tuple[int, int]
    #: What a list of sequences says of it. `frames` is there only if its file has more.
    listed: dict[str, Any] = field(default_factory=dict, kw_only=True, compare=False)

    @property
    def width(self) -> int:
        return self.form.width

    @property
    def height(self) -> int:
        return self.form.height

    def frames(self, start: int = 0, stop: int | None = None) -> Iterator[Planes]:
        """Yield the frames from `start` up to `stop`. Raise InputError if the file has changed."""
        start, stop, _ = slice(start, stop).indices(self.length)
        with reading(self.path), self.path.open("rb") as file:
            self.check_unchanged()
            if is_y4m(self.path):
                file.readline(MAX_LINE)
            for _ in itertools.islice(_frame_starts(file, self.path, self.form), start, stop):
                self.check_unchanged()
                yield _planes(file.read(self.form.frame_bytes), self.form)

    def check_unchanged(self) -> None:
        if stamp_of(self.path) != self.stamp:
            raise InputError("it has changed. Run the command again")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to read a clip into an InputError that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}.") from None


def open_clip(path: Path, name: str, size: tuple[int, int] | None = None) -> Clip:
    """Check and describe a clip. It reads the whole file, to find any fault before the work.

    `size` is the width and height of a `.yuv`, if they are known from elsewhere than its name.
    """
    with reading(path):
        stamp = stamp_of(path)
        with path.open("rb") as file:
            notes: tuple[str, ...] = ()
            if is_y4m(path):
                form = form_in_header(file.readline(MAX_LINE))
            elif file.peek().startswith(b"YUV4MPEG2 "):
                raise InputError("it has a YUV4MPEG2 header. Call it .y4m")
            else:
                form, notes = form_in_name(path.stem, size)
            content, length = hashlib.sha256(f"{form} {form.rate}".encode()), 0
            for length, _ in enumerate(_frame_starts(file, path, form), 1):
                data = file.read(form.frame_bytes)
                _check_depth(data, form, first=length == 1 and not is_y4m(path))
                content.update(data)
        if not length:
            raise InputError("it holds no frames. Remove it")
    return Clip(path, name, form, length, content.hexdigest()[:16], notes, stamp)


def is_y4m(path: Path) -> bool:
    return path.suffix.lower() == ".y4m"


def bytes_of(planes: Planes, form: ClipFormat) -> bytes:
    """Return a frame as a raw file holds it."""
    return b"".join(plane.numpy().astype(form.dtype).tobytes() for plane in planes)


def stamp_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _frame_starts(file: IO[bytes], path: Path, form: ClipFormat) -> Iterator[None]:
    """Move the file to each frame's first sample in turn, and yield there."""
    size = path.stat().st_size
    if not is_y4m(path) and size % form.frame_bytes:
        raise InputError(
            f"it has {size % form.frame_bytes:,} bytes beyond {size // form.frame_bytes} frames of "
            f"{form}. Correct the size, chroma format or bit depth in its name, or get a whole copy"
        )
    while file.tell() < size:
        marked = not is_y4m(path) or file.readline(MAX_LINE).startswith(b"FRAME")
        if not marked or (end := file.tell() + form.frame_bytes) > size:
            raise InputError(f"it is cut or damaged near byte {file.tell():,}. Get a whole copy")
        yield
        file.seek(end)


def _check_depth(data: bytes, form: ClipFormat, first: bool) -> None:
    """Raise InputError if the samples contradict the bit depth, which a file's size cannot show."""
    words = np.frombuffer(data, "<u2", len(data) // 2)
    if form.depth > 8 and words.max() > form.peak:
        raise InputError(f"it has samples over {form.peak}, so it is not {form}. Correct its name")
    # Read as bytes, every second sample would be 3 or less, in luma and in chroma.
    if form.depth == 8 and first and len(words) > 8 and 255 < words.max() < 1024:
        raise InputError("its samples look like 10 bit. Put _10bit in its name, and no 8bit")


def _planes(data: bytes, form: ClipFormat) -> Planes:
    samples = torch.from_numpy(np.frombuffer(data, form.dtype).astype(np.int16))
    parts = samples.split([rows * columns for rows, columns in form.shapes])
    return tuple(part.view(shape) for part, shape in zip(parts, form.shapes, strict=True))
