"""Saves decoded frames as `.y4m` or `.yuv`, one at a time."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from compressai_runner.media.clips.formats import OUR_TAG, ClipFormat, form_in_name, header_of
from compressai_runner.media.clips.reading import Planes, bytes_of, is_y4m
from compressai_runner.media.folders import is_raw_clip
from compressai_runner.support.errors import InputError
from compressai_runner.support.outputs import Output

_MARK = f" {OUR_TAG}\n".encode()
_FFMPEG_LINE = 128  # it refuses a longer header


def check_clip_name(path: Path, form: ClipFormat) -> None:
    """Raise InputError unless the name suits a clip of this format, and would not mislead."""
    if not is_raw_clip(path.name):
        raise InputError(f"{path} is to hold video. End its name in .y4m or .yuv.")
    try:
        named = form if is_y4m(path) else form_in_name(path.stem)[0]
    except InputError:  # it names no format, so no reader will take it for another
        return
    if str(named) != str(form):
        fitting = f"{form.width}x{form.height}_{form.chroma}_{form.depth}bit"
        raise InputError(
            f"{path} would be read as {named}, and is {form}. Put {fitting} in its name."
        )


@contextlib.contextmanager
def clip_writer(out: Output, form: ClipFormat) -> Iterator[Callable[[Planes], None]]:
    """Give a function that adds a frame to a new clip. The file appears when the block ends."""
    with out.writer() as file:
        if is_y4m(out.path):
            header = header_of(form)
            file.write(header + (_MARK if len(header + _MARK) <= _FFMPEG_LINE else b"\n"))

        def write(planes: Planes) -> None:
            if is_y4m(out.path):
                file.write(b"FRAME\n")
            file.write(frame := bytes_of(planes, form))
            out.check_written(file, frame)

        yield write
