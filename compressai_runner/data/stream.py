"""Training data as an endless stream.

Sample number n, with its crop and flips, is a pure function of (seed, n). So a run's place in its
data is one integer, whatever the number of workers or ranks.
"""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressai_runner.data.reading import to_float
from compressai_runner.data.sources import Source, check_size, iterate
from compressai_runner.data.workers import prefetched
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError

_MAX_BAD_IN_A_ROW = 100


class Cropper:
    def __init__(self, size: int, augment: Sequence[str]) -> None:
        self.size = size
        self.augment = augment

    def __call__(self, pixels: Tensor, random: np.random.Generator) -> Tensor:
        top, left = (random.integers(side - self.size + 1) for side in pixels.shape[1:])
        crop = pixels[:, top : top + self.size, left : left + self.size]
        hflip, vflip, transpose, shuffle = random.random(4) < 0.5
        if hflip and "hflip" in self.augment:
            crop = crop.flip(2)
        if vflip and "vflip" in self.augment:
            crop = crop.flip(1)
        if transpose and "transpose" in self.augment:
            crop = crop.transpose(1, 2)
        if shuffle and "shuffle_channels" in self.augment:
            crop = crop[random.permutation(3).tolist()]
        return crop


class Stream:
    """Full batches of float crops in [0, 1], without end. `batch_size` is over all ranks."""

    def __init__(self, cropper: Cropper, batch_size: int, description: str) -> None:
        self.cropper = cropper
        self.batch_size = batch_size
        self.description = description
        self.notes: list[str] = []

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        """This rank's share of each batch, from sample number `start` on."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        return self.description


class ShuffledStream(Stream):
    """Every image once in each pass, in a new order."""

    def __init__(self, source: Source, cropper: Cropper, batch_size: int, workers: int) -> None:
        super().__init__(cropper, batch_size, f"{len(source):,} images in {source.description}")
        self.source = source
        self.workers = workers
        self._order: tuple[Any, Any] = (None, None)
        self._reported: set[int] = set()

    def __len__(self) -> int:
        """Batches in one pass. The last one is filled from the next pass."""
        return math.ceil(len(self.source) / self.batch_size)

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        share = self.batch_size // ranks
        firsts = itertools.count(start + rank * share, self.batch_size)
        yield from prefetched(self._batch, ((seed, n, share) for n in firsts), self.workers)

    def _batch(self, seed: int, first: int, count: int) -> Tensor:
        return to_float(torch.stack([self.sample(seed, n) for n in range(first, first + count)]))

    def sample(self, seed: int, number: int) -> Tensor:
        turn, place = divmod(number, len(self.source))
        if self._order[0] != (seed, turn):
            shuffler = np.random.default_rng(rng.derive(seed, "order", turn))
            self._order = ((seed, turn), shuffler.permutation(len(self.source)))
        sample_seed = rng.derive(seed, "sample", number)
        # A file that turns out to be bad gives its place to the next in this pass's order.
        for offset in range(min(len(self.source), _MAX_BAD_IN_A_ROW)):
            index = int(self._order[1][(place + offset) % len(self.source)])
            try:
                picture = self.source.read(index, sample_seed)
                _, height, width = picture.pixels.shape
                check_size(picture.name, width, height, self.cropper.size)
            except InputError as error:
                problem = error
                if index not in self._reported and len(self.source) > 1:
                    self._reported.add(index)
                    warn(f"skipping a training image: {error}")
            else:
                return self.cropper(picture.pixels, np.random.default_rng(sample_seed))
        raise InputError(f"no usable training image in {self.source.description}: {problem}")


class SequentialStream(Stream):
    """A Dataset without an index, in its own order. Resuming reads it again up to its place."""

    def __init__(self, dataset: Any, limit: int | None, cropper: Cropper, batch_size: int) -> None:
        super().__init__(cropper, batch_size, type(dataset).__name__)
        self.dataset = dataset
        self.limit = limit

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        samples = itertools.islice(self._samples(seed), start, None)
        while True:
            batch = torch.stack(list(itertools.islice(samples, self.batch_size)))
            yield to_float(batch.chunk(ranks)[rank])

    def _samples(self, seed: int) -> Iterator[Tensor]:
        for turn in itertools.count():
            random = np.random.default_rng(rng.derive(seed, "crops", turn))
            picture = None
            for picture in iterate(self.dataset, rng.derive(seed, turn), self.limit):
                _, height, width = picture.pixels.shape
                check_size(f"item {picture.name}", width, height, self.cropper.size)
                yield self.cropper(picture.pixels, random)
            if picture is None:
                raise InputError(
                    f"{self.description} gave no items. It must start again each time."
                )
