"""Loads runs of consecutive frames from numbered images, as (frames, 3, height, width)."""

import torch
from torch import Tensor

from compressai_runner.config.schema import LoaderConfig
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.sources import check_size
from compressai_runner.data.streams.stream import ShuffledStream
from compressai_runner.data.workers import cores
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


class FrameSource:
    """A `Source` whose items are runs of frames. `read` joins a run's frames along the channels."""

    def __init__(self, files: FileSource, runs: list[list[str]]) -> None:
        self.files, self.samples = files, files.samples
        self.description = files.description
        self.notes = files.notes
        places = {name: place for place, name in enumerate(files.names)}
        whole = [run for run in runs if all(name in places for name in run)]
        self._runs = torch.tensor([[places[name] for name in run] for run in whole])
        self.frames = len(runs[0])

    def __len__(self) -> int:
        return len(self._runs)

    def pictures(self, index: int) -> list[Picture]:
        """Read the frames of one run, which must all have the same size."""
        first, *others = pictures = [self.files.read(n) for n in self._runs[index].tolist()]
        for other in others:
            if other.pixels.shape != first.pixels.shape:
                raise InputError(f"{first.name} and {other.name} of one clip differ in size")
        return pictures

    def read(self, index: int, seed: int = 0) -> Picture:
        pictures = self.pictures(index)
        pixels = torch.cat([picture.pixels for picture in pictures])
        return Picture(pictures[0].name, pixels, pictures[0].conversions)

    def fingerprint(self) -> str:
        return f"{len(self)} runs of {self.frames} in {self.files.fingerprint()}"

    def __str__(self) -> str:
        return f"{plural(len(self), 'run')} of {self.frames} frames in {self.description}"


class FrameStream(ShuffledStream):
    """Streams every run of frames once in each pass. A run's frames share one crop and one flip."""

    source: FrameSource

    def __init__(self, source: FrameSource, config: LoaderConfig) -> None:
        super().__init__(source, config)
        self.description, self.medium = str(source), CLIPS

    def prepare(self, device: torch.device, batches: int | None) -> None:
        super().prepare(device, batches)
        # Nothing is saved by decoding all frames for a run that does not get through them.
        reads = None if batches is None else batches * self.batch_size * self.source.frames
        worthwhile = reads is None or reads > len(self.source.files)
        if self.config.cache or (self.config.cache is None and worthwhile):
            self.source.files.fill_cache(self.workers and cores())

    def sample(self, seed: int, number: int) -> Tensor:
        pictures, window = self.choose(seed, number, self._pictures)
        return torch.stack([window.cut(picture.pixels) for picture in pictures])

    def _pictures(self, index: int, seed: int) -> tuple[list[Picture], int, int]:
        pictures = self.source.pictures(index)
        _, height, width = pictures[0].pixels.shape
        check_size(pictures[0].name, width, height, self.cropper.size)
        return pictures, height, width


class HeldOutFrames(HeldOut):
    """Loads runs of frames for validation, in batches of (N, frames, 3, height, width)."""

    source: FrameSource

    def __init__(self, source: FrameSource, config: LoaderConfig) -> None:
        super().__init__(source, config, named=False)
        self.description, self.medium = str(source), CLIPS

    def _batch(self, indices: list[int]) -> Tensor:
        return super()._batch(indices).unflatten(1, (self.source.frames, -1))
