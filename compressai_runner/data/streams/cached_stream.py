"""Serves a folder's training stream from decoded images, which gives the same samples faster."""

import contextlib
import itertools
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor

from compressai_runner.config.schema import LoaderConfig
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.streams.cropping import gather
from compressai_runner.data.streams.stream import ShuffledStream
from compressai_runner.data.workers import prefetched, workers_for
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError

# By then the step has taken the memory that it needs, so what is free is really free.
BATCHES_BEFORE_UPLOAD = 20
_BATCHES_IN_A_PLAN = 32
# On a CPU, cutting crops from so little takes less time than handing them between processes.
_SMALL_BYTES = 2**30


class CachedStream(ShuffledStream):
    """Streams images from the decoded cache, and crops them on the GPU if they all fit there."""

    source: FileSource

    def __init__(self, source: FileSource, config: LoaderConfig) -> None:
        super().__init__(source, config)
        self.workers = config.workers or 0  # until `prepare` knows whether any would pay
        #: Where each image begins, once all lie end to end on the device.
        self._starts: dict[str, int] = {}
        self.resident_bytes = 0

    def prepare(self, device: torch.device, batches: int | None) -> None:
        super().prepare(device, batches)
        is_light = not self.config.downscale and 0 < self._bytes() <= _SMALL_BYTES
        if not (device.type == "cpu" and is_light):
            self.workers = workers_for(self.config.workers)

    def batches(
        self, seed: int, start: int = 0, rank: int = 0, ranks: int = 1
    ) -> Generator[Tensor, None, None]:
        with contextlib.closing(super().batches(seed, start, rank, ranks)) as streamed:
            yield from itertools.islice(streamed, BATCHES_BEFORE_UPLOAD)
            # `gather` only picks pixels, so crops that are shrunk keep coming from the workers.
            if self.config.downscale or not 0 < self._bytes() <= room_on(self.device):
                yield from streamed
        pixels, share = self._upload(), self.batch_size // ranks
        first = start + BATCHES_BEFORE_UPLOAD * self.batch_size + rank * share
        firsts = itertools.count(first, _BATCHES_IN_A_PLAN * self.batch_size)
        jobs = ((seed, n, share) for n in firsts)
        with contextlib.closing(prefetched(self._plan, jobs, min(self.workers, 2))) as plans:
            for plan in plans:
                for walks in plan.to(self.device, non_blocking=True):
                    yield self.medium.samples.to_float(gather(pixels, walks, self.cropper.size))

    def _bytes(self) -> int:
        return sum(map(self.source.cache.bytes_of, self.source.cache.entries.values()))

    def _upload(self) -> Tensor:
        cache, dtype = self.source.cache, self.medium.samples.dtype
        pixels = torch.empty(self._bytes() // dtype.itemsize, dtype=dtype, device=self.device)
        say(f"Keeping the training images on {self.device} ({pixels.nbytes / 1e9:.2f} GB).")
        place = 0
        for name in cache.entries:
            try:
                image = cache.read(name).flatten()
            except InputError:
                continue  # it is reported when training comes to it
            pixels[place : place + len(image)].copy_(image)
            self._starts[name] = place
            place += len(image)
        self.resident_bytes = pixels.nbytes
        return pixels

    def _plan(self, seed: int, first: int, share: int) -> Tensor:
        """Return the `Window.walk` of each of this rank's samples, for several batches."""
        places = itertools.product(range(_BATCHES_IN_A_PLAN), range(share))
        numbers = (first + batch * self.batch_size + sample for batch, sample in places)
        walks = [self.choose(seed, number, self._walk) for number in numbers]
        return torch.tensor(walks).view(_BATCHES_IN_A_PLAN, share, -1)

    def _walk(self, index: int, seed: int) -> list[int]:
        name = self.source.names[index]
        if name not in self._starts:
            self.source.read(index)  # raises what is wrong with it
            raise InputError(f"{name} changed while the images were being decoded")
        entry = self.source.cache.entries[name]
        window = self.cropper.draw(entry.height, entry.width, np.random.default_rng(seed))
        return window.walk(self._starts[name], entry.height, entry.width)


def room_on(device: torch.device) -> int:
    """Return the bytes that images may take on a device: half of a GPU's free memory, or else 0.

    The other half is left for validation and other processes.
    """
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 0
