"""Loaders for validation and inference, which give every image or clip exactly once."""

import math
from collections import defaultdict
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from compressai_runner.config.schema import LoaderConfig, crop_sides
from compressai_runner.data.frames import files_of, played
from compressai_runner.data.sources import Source, check_size
from compressai_runner.data.workers import JOBS_AHEAD, prefetched, workers_for
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.images.medium import for_scoring
from compressai_runner.media.item import Picture
from compressai_runner.media.medium import tally
from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError, RunError

#: By default, there are no more workers than keep the batches that wait within this many bytes.
_BYTES_AHEAD = 2**30


class HeldOut:
    """Loads whole images, or centre crops, as floats in [0, 1]. Each batch has images of one size.

    With `named`, a batch is a dict of `image`, `name` and `conversions`. Runs of frames come as
    (N, frames, 3, height, width). All images are read once at the start, so that a bad one stops
    the run before it has trained.
    """

    #: The names of its images that a training loader has too.
    trained_on: frozenset[str] = frozenset()

    def __init__(self, source: Source, config: LoaderConfig, *, named: bool = False) -> None:
        self.source, self.config, self.named = source, config, named
        #: The metrics that it is scored in, beside the registered ones.
        self.metrics = config.metrics or []
        self.medium, self.description = source.medium, str(source)
        self.crop = crop_sides(config.crop) if config.crop else None
        self.batch_size, self.every = config.batch_size or 1, config.every or 1
        self.workers = workers_for(config.workers, len(files_of(source) or source) < 100)
        by_size: dict[tuple[int, ...], list[int]] = defaultdict(list)
        conversions = []
        surveys = prefetched(self._survey, zip(range(len(source))), self.workers)
        for index, (size, changes) in enumerate(surveys):
            by_size[size].append(index)
            conversions.append(changes)
        self.smallest_side = min(min(size[1:]) for size in by_size)
        self.notes = [*source.notes, *tally(conversions, "images")]
        self._batches = sorted(
            indices[first : first + self.batch_size]
            for indices in by_size.values()
            for first in range(0, len(indices), self.batch_size)
        )
        shapes = ((min(len(each), self.batch_size), *size) for size, each in by_size.items())
        #: The images, channels, height and width of the batch with the most samples.
        self.largest_batch = max(shapes, key=math.prod)
        self._batch_bytes = math.prod(self.largest_batch) * torch.float32.itemsize
        if config.workers is None:
            most = _BYTES_AHEAD // (JOBS_AHEAD * self._batch_bytes)
            self.workers = min(self.workers, max(1, most))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Generator[Any, None, None]:
        return self.batches()

    def batches(self, rank: int = 0, ranks: int = 1) -> Generator[Any, None, None]:
        """Yield this rank's share of the batches. Raise RunError if an image is lost by now."""
        try:
            yield from prefetched(self._batch, zip(self._batches[rank::ranks]), self.workers)
        except InputError as error:
            raise self._lost(error) from None

    def host_bytes(self, pinned: bool) -> int:
        """Return the most memory that the batches in use and on their way take on the host."""
        each = self._batch_bytes
        # A process that converts a batch holds it twice, and torch pins in powers of two.
        arrived = 2 ** math.ceil(math.log2(each)) if pinned and self.workers else each
        waiting = min(len(self), JOBS_AHEAD * self.workers + 1)
        return waiting * arrived + min(len(self), max(1, self.workers)) * 2 * each

    def _lost(self, cause: object) -> RunError:
        return RunError(
            f"the {self.description} cannot all be scored any more ({cause}). Put them back, and "
            "resume the run."
        )

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def _survey(self, index: int) -> tuple[tuple[int, ...], tuple[str, ...]]:
        with for_scoring():
            first, *_ = [
                (self._cropped(p).shape, p.conversions) for p in self.source.pictures(index)
            ]
        (channels, height, width), conversions = first
        return ((self.config.frames or 1) * channels, height, width), conversions

    def _batch(self, indices: list[int]) -> Any:
        if frames := self.config.frames:
            runs = [played(map(self._cropped, self.source.pictures(n)), frames) for n in indices]
            return self.medium.samples.to_float(torch.stack(runs))
        pictures = [each for index in indices for each in self.source.pictures(index)]
        images = self.medium.samples.to_float(torch.stack(list(map(self._cropped, pictures))))
        if not self.named:
            return images
        return {
            "image": images,
            "name": [picture.name for picture in pictures],
            "conversions": [picture.conversions for picture in pictures],
        }

    def _cropped(self, picture: Picture) -> Tensor:
        if self.crop is None:
            return picture.pixels
        _, height, width = picture.pixels.shape
        check_size(picture.name, width, height, self.crop)
        rows, columns = self.crop
        top, left = (height - rows) // 2, (width - columns) // 2
        return picture.pixels[:, top : top + rows, left : left + columns]


class ClipSet(HeldOut):
    """An inference loader whose batches are Clips. The first `frames` of each are scored."""

    def __init__(self, path: str, config: LoaderConfig) -> None:
        root, names, notes = CLIPS.find(path, config.split)
        self.root, self.medium = root, CLIPS.changed(frames=config.frames)
        self.batch_size, self.every, self.metrics = 1, config.every or 1, config.metrics or []
        listed = CLIPS.listed(path)
        self.clips = [CLIPS.open(root / n, n, listed.get(n)) for n in names[: config.limit]]
        self.description = f"{plural(len(self.clips), 'clip')} in {root}"
        self.notes = [f"{clip.name}: {note}" for clip in self.clips for note in clip.conversions]
        self.notes += notes

    def __len__(self) -> int:
        return len(self.clips)

    def batches(self, rank: int = 0, ranks: int = 1) -> Generator[Any, None, None]:
        for clip in self.clips[rank::ranks]:
            if not clip.path.exists():
                raise self._lost(f"{clip.path} is gone")
            yield clip

    def fingerprint(self) -> str:
        return " ".join(sorted(clip.digest for clip in self.clips))
