"""Shrinks a run that was set up in Python to a few small steps, as `--dry-run` does a config."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from compressai_runner.config import dry_runs
from compressai_runner.config.schema import Settings
from compressai_runner.data.streams.stream import Stream
from compressai_runner.training.batches import take
from compressai_runner.training.resumable_loader import iterate_loader, length


def shrink(
    settings: Settings, loaders: Mapping[str, Any], ranks: int, *, of_clips: bool
) -> dict[str, Any]:
    """Shorten the run in `settings`, and return its loaders, or their settings, cut down."""
    loaders = {name: loader for name, loader in loaders.items() if loader is not None}
    limits = dry_runs.limits(loaders, ranks, of_clips=of_clips)
    settings.steps, settings.steps_per_epoch = limits["steps"], limits["steps_per_epoch"]
    settings.divergence = {**(settings.divergence or {}), **limits["divergence"]}
    by_settings = {name: {**loaders[name], **cut} for name, cut in limits["loaders"].items()}
    return {
        name: by_settings.get(name) or FewBatches(each, ranks) for name, each in loaders.items()
    }


class FewBatches:
    """A dry run's view of a ready loader: its first batches, cut down, read without workers."""

    def __init__(self, loader: Any, ranks: int) -> None:
        self.loader: Any = copy.copy(loader) if isinstance(loader, DataLoader) else loader
        self.batch_size = dry_runs.BATCH_SIZE * ranks
        if isinstance(loader, DataLoader):
            self.loader.num_workers = 0

    def __len__(self) -> int:
        return min(dry_runs.STEPS, length(self.loader) or dry_runs.STEPS)

    def __iter__(self) -> Iterator[Any]:
        streams = isinstance(self.loader, Stream)
        batches = self.loader.batches(seed=0) if streams else iterate_loader(self.loader)
        for batch in itertools.islice(batches, dry_runs.STEPS):
            yield take(batch, slice(self.batch_size))
