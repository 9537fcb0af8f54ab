"""Reads runs of consecutive frames from numbered images."""

import torch

from compressai_runner.data.file_source import FileSource
from compressai_runner.data.sources import Source
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.numbered import numbered_clips
from compressai_runner.media.item import Picture
from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError


def runs_of(names: list[str], frames: int, stride: int) -> list[list[str]]:
    """Group file names into runs of `frames` consecutive frames, starting one every `stride`."""
    ordered = numbered_clips(names)
    runs = [c[n : n + frames] for c in ordered for n in range(0, len(c) - frames + 1, stride)]
    if not runs:
        longest = max(map(len, ordered), default=0)
        raise InputError(
            f"no clip has {frames} frames in a row; the longest has {longest}. Lower `frames`, or "
            "give each clip a folder of numbered images, such as frame1.png and frame2.png."
        )
    return runs


class FrameSource(Source):
    """A source whose items are those of the `runs` of which `files` has every frame."""

    medium = CLIPS

    def __init__(self, files: FileSource, runs: list[list[str]]) -> None:
        self.files, self.description, self.notes = files, files.description, files.notes
        places = {name: place for place, name in enumerate(files.names)}
        whole = [run for run in runs if all(name in places for name in run)]
        self._runs = torch.tensor([[places[name] for name in run] for run in whole])
        self.frames = len(runs[0])

    def __len__(self) -> int:
        return len(self._runs)

    def __str__(self) -> str:
        return f"{plural(len(self), 'run')} of {self.frames} frames in {self.description}"

    def pictures(self, index: int, seed: int = 0) -> list[Picture]:
        """Read the frames of one run, which must all have the same size."""
        first, *others = pictures = [self.files.read(n) for n in self._runs[index].tolist()]
        for other in others:
            if other.pixels.shape != first.pixels.shape:
                raise InputError(f"{first.name} and {other.name} of one clip differ in size")
        return pictures

    def fingerprint(self) -> str:
        return f"{len(self)} runs of {self.frames} in {self.files.fingerprint()}"


def files_of(source: object) -> FileSource | None:
    """Return the image files behind a source of images or of frames, if it has any."""
    files = source.files if isinstance(source, FrameSource) else source
    return files if isinstance(files, FileSource) else None
