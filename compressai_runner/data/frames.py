"""Reads runs of consecutive frames, from numbered images or from video files."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from compressai_runner.data.file_source import FileSource
from compressai_runner.data.sources import Source
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.item import Picture
from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError


class Runs:
    """Finds runs of `frames` frames in clips, one every `stride`. A shorter clip is one run.

    `names` has the frames of all runs, and `spans` has each run's start and stop in that.
    """

    def __init__(
        self, clips: Sequence[list[str]], frames: int, stride: int, limit: int | None = None
    ) -> None:
        self.frames, self.names = frames, list[str]()
        spans: list[tuple[int, int]] = []
        for clip in clips:
            length, room = min(len(clip), frames), limit and limit - len(spans)
            starts = range(0, len(clip) - length + 1, stride)[:room]
            if starts and length >= min(2, frames):  # one picture is no video
                first = len(self.names)
                spans += [(first + start, first + start + length) for start in starts]
                self.names += clip[: starts[-1] + length]
        if not spans:
            raise InputError(
                "no clip has two frames in a row. Name video files, or give each clip a folder of "
                "numbered images, such as frame1.png and frame2.png."
            )
        self.spans = np.array(spans)

    def keep_whole(self, usable: Sequence[bool]) -> None:
        """Drop the runs with a frame that is not usable. There is an entry for each name."""
        lost = np.cumsum([False, *np.logical_not(usable)])
        self.spans = self.spans[lost[self.spans[:, 0]] == lost[self.spans[:, 1]]]


class FrameSource(Source):
    """A source whose items are the `runs` of frames in `files`."""

    medium = CLIPS

    def __init__(self, files: FileSource, runs: Runs) -> None:
        self.files, self.description, self.notes = files, files.description, files.notes
        self.runs, self.frames = runs, runs.frames
        if short := int((np.diff(runs.spans) < runs.frames).sum()):
            files.notes.append(
                f"{short:,} of the clips: under {runs.frames} frames, so played back and forth"
            )

    def __len__(self) -> int:
        return len(self.runs.spans)

    def __str__(self) -> str:
        return f"{plural(len(self), 'run')} of {self.frames} frames in {self.description}"

    def pictures(self, index: int, seed: int = 0) -> Iterator[Picture]:
        """Read each frame of a run once, one at a time. They must all have the same size."""
        start, stop = self.runs.spans[index]
        first, size = self.runs.names[start], None
        for frame in self.files.read_all(self.runs.names[start:stop]):
            if frame.pixels.shape != (size := size or frame.pixels.shape):
                raise InputError(f"{first} and {frame.name} of one clip differ in size")
            yield frame

    def fingerprint(self) -> str:
        return f"{len(self)} runs of {self.frames} in {self.files.fingerprint()}"


def played(crops: Iterator[Tensor], frames: int) -> Tensor:
    """Stack so many frames of a run. A short one is played back and forth: 0 1 2 1 0 1."""
    own = [crop.contiguous() for crop in crops]  # a view would keep its whole frame in memory
    return torch.stack(list(itertools.islice(itertools.cycle(own + own[-2:0:-1]), frames)))


def files_of(source: object) -> FileSource | None:
    """Return the files behind a source of images or of frames, if it has any."""
    files = source.files if isinstance(source, FrameSource) else source
    return files if isinstance(files, FileSource) else None
