"""Training data as an endless stream.

Sample number n, with its crop and flips, is a pure function of (seed, n). So a run's place in its
data is one integer, whatever the number of workers or ranks.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from compressai_runner.config.schema import LoaderConfig, crop_sides
from compressai_runner.data.frames import files_of, played
from compressai_runner.data.sources import Source, check_size, iterate
from compressai_runner.data.streams.cropping import Cropper
from compressai_runner.data.workers import cores, prefetched, workers_for
from compressai_runner.media.images.medium import images_of
from compressai_runner.media.medium import Medium
from compressai_runner.media.samples import SampleFormat
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError

_MAX_BAD_IN_A_ROW = 100

T = TypeVar("T")


class Stream:
    """Yields full batches of float crops in [0, 1], without end. `batch_size` is over all ranks."""

    def __init__(self, config: LoaderConfig, description: str, medium: Medium) -> None:
        assert config.crop and config.batch_size
        self.config, self.medium = config, medium
        size = crop_sides(config.crop)
        self.cropper = Cropper(size, config.augment or [], config.downscale, medium.samples)
        self.batch_size: int = config.batch_size
        self.description = description
        self.notes: list[str] = []
        #: The reason for each file that was left out.
        self.skipped: list[str] = []
        self.device = torch.device("cpu")

    def prepare(self, device: torch.device, batches: int | None) -> None:
        """Get ready to serve about that many batches, on `device`."""
        self.device = device

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        """Yield this rank's share of each batch, from sample number `start` on."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return text that identifies the data, so that a change to it can be noticed."""
        return self.description


class ShuffledStream(Stream):
    """Streams every item once in each pass, in a new order each time.

    The frames of a run share one crop and one flip, and come as (frames, 3, height, width).
    """

    def __init__(self, source: Source, config: LoaderConfig) -> None:
        super().__init__(config, str(source), source.medium)
        self.source = source
        self.notes += source.notes
        self.workers = workers_for(config.workers)
        self._order: tuple[Any, Any] = (None, None)
        self._reported: set[int] = set()

    def __len__(self) -> int:
        """Return the number of batches in one pass. The last one is filled from the next pass."""
        return math.ceil(len(self.source) / self.batch_size)

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def prepare(self, device: torch.device, batches: int | None) -> None:
        super().prepare(device, batches)
        config, files = self.config, files_of(self.source)
        if not files or config.cache is False:
            return
        # Nothing is saved by decoding all images for a run that does not get through them.
        enough = math.ceil(len(files.headers) / (self.batch_size * (config.frames or 1)))
        if config.cache or batches is None or batches > enough:
            files.fill_cache(cores() if config.workers is None else config.workers)

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        share = self.batch_size // ranks
        jobs = ((seed, n, share) for n in itertools.count(start + rank * share, self.batch_size))
        with contextlib.closing(prefetched(self._batch, jobs, self.workers)) as batches:
            for batch in batches:
                # As bytes for photos, a quarter of the traffic between processes and to a GPU.
                yield self.medium.samples.to_float(batch.to(self.device, non_blocking=True))

    def _batch(self, seed: int, first: int, count: int) -> Tensor:
        crops = [self.sample(seed, n) for n in range(first, first + count)]
        mixed = len({crop.dtype for crop in crops}) > 1
        return torch.stack(list(map(self.medium.samples.to_float, crops)) if mixed else crops)

    def sample(self, seed: int, number: int) -> Tensor:
        """Return the crop that is sample `number` of the stream with this seed."""
        return self.choose(seed, number, self._cut)

    def _cut(self, index: int, seed: int) -> Tensor:
        first = next(pictures := iter(self.source.pictures(index, seed)))
        check_size(first.name, first.width, first.height, self.cropper.size)
        window = self.cropper.draw(first.height, first.width, np.random.default_rng(seed))
        crops = (window.cut(picture.pixels) for picture in itertools.chain([first], pictures))
        return played(crops, self.config.frames) if self.config.frames else next(crops)

    def choose(self, seed: int, number: int, take: Callable[[int, int], T]) -> T:
        """Return `take(index, sample_seed)` for sample `number`, skipping unreadable images."""
        turn, place = divmod(number, len(self.source))
        if self._order[0] != (seed, turn):
            shuffler = np.random.default_rng(rng.derive(seed, "order", turn))
            self._order = ((seed, turn), shuffler.permutation(len(self.source)))
        sample_seed = rng.derive(seed, "sample", number)
        # A file that turns out to be bad gives its place to the next in this pass's order.
        for offset in range(min(len(self.source), _MAX_BAD_IN_A_ROW)):
            index = int(self._order[1][(place + offset) % len(self.source)])
            try:
                return take(index, sample_seed)
            except InputError as error:
                problem = error
                if index not in self._reported and len(self.source) > 1:
                    self._reported.add(index)
                    warn(f"skipping a training image: {error}")
        raise InputError(f"no usable training image in {self.source.description}: {problem}")


class SequentialStream(Stream):
    """Streams a Dataset without an index, in its own order. Resuming rereads it to its place."""

    def __init__(self, dataset: Any, config: LoaderConfig, samples: SampleFormat) -> None:
        super().__init__(config, type(dataset).__name__, images_of(samples))
        self.dataset = dataset

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        samples = itertools.islice(self._samples(seed), start, None)
        while True:
            batch = torch.stack(list(itertools.islice(samples, self.batch_size)))
            yield self.medium.samples.to_float(batch.chunk(ranks)[rank])

    def _samples(self, seed: int) -> Iterator[Tensor]:
        for turn in itertools.count():
            random = np.random.default_rng(rng.derive(seed, "crops", turn))
            picture = None
            limit, samples = self.config.limit, self.medium.samples
            for picture in iterate(self.dataset, rng.derive(seed, turn), limit, samples):
                for change in set(picture.conversions).difference(self.notes):
                    self.notes.append(change)
                    warn(f"{self.description}, item {picture.name}: {change}")
                _, height, width = picture.pixels.shape
                check_size(f"item {picture.name}", width, height, self.cropper.size)
                yield self.cropper.draw(height, width, random).cut(picture.pixels)
            if picture is None:
                raise InputError(
                    f"{self.description} gave no items. It must start again each time."
                )
