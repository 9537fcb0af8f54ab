"""Shrinks a run that was set up in Python to a few small steps, as `--dry-run` does a config."""

import copy
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from compressai_runner.config.loading import (
    DRY_RUN_BATCH,
    DRY_RUN_DIVERGENCE,
    DRY_RUN_STEPS,
    dry_run_name,
)
from compressai_runner.data.streams.stream import Stream
from compressai_runner.training.batches import take
from compressai_runner.training.resumable_loader import iterate_loader, length
from compressai_runner.training.runner_type import Runner


def shrink(runner: Runner) -> None:
    """Cut the loaders and the length down, and move the run to a folder of its own."""
    ranks = runner.engine.num_processes
    runner.loaders = {name: FewBatches(each, ranks) for name, each in runner.loaders.items()}
    runner.settings.steps = runner.settings.steps_per_epoch = DRY_RUN_STEPS
    runner.settings.divergence = {**(runner.settings.divergence or {}), **DRY_RUN_DIVERGENCE}
    if logdir := runner._logdir and Path(runner._logdir):
        runner._logdir = logdir.parent / "dry-runs" / dry_run_name(logdir.name)


class FewBatches:
    """A dry run's view of a loader: its first batches, cut down, read without workers."""

    def __init__(self, loader: Any, ranks: int) -> None:
        self.loader: Any = copy.copy(loader) if isinstance(loader, DataLoader) else loader
        self.batch_size = DRY_RUN_BATCH * ranks
        if isinstance(loader, DataLoader):
            self.loader.num_workers = 0

    def __len__(self) -> int:
        return min(DRY_RUN_STEPS, length(self.loader) or DRY_RUN_STEPS)

    def __iter__(self) -> Iterator[Any]:
        streams = isinstance(self.loader, Stream)
        batches = self.loader.batches(seed=0) if streams else iterate_loader(self.loader)
        for batch in itertools.islice(batches, DRY_RUN_STEPS):
            yield take(batch, slice(self.batch_size))
