"""Runs jobs on images in worker processes, ahead of the loop, and shows their progress."""

import itertools
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from compressai_runner.support.errors import InputError, RunError


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found or 1


def workers_for(chosen: int | None, few_images: bool = False) -> int:
    """Return a loader's number of workers: by default, the cores that one rank can spare."""
    spare = max(0, min(8, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))
    return chosen if chosen is not None else 0 if few_images else spare


def progress(items: Iterable[Any] | None, title: str | None = None, **options: Any) -> tqdm:
    """Return a progress bar that is silent for quick work, and updates a log file every 30 s."""
    pace = (
        {"delay": 2} if sys.stderr.isatty() else {"delay": 5, "mininterval": 30, "maxinterval": 60}
    )
    return tqdm(items, title, leave=False, **{"unit": " images"} | pace | options)


def prefetched(
    function: Callable[..., Any],
    jobs: Iterable[tuple[Any, ...]],
    workers: int,
    interruptible: bool = False,
) -> Generator[Any, None, None]:
    """Yield `function(*job)` for each job in order, computed ahead in `workers` processes.

    They are a DataLoader's workers, which take one thread each, look ahead only a little, and end
    with this process. They ignore signals unless `interruptible`, which long jobs should set.
    """
    if not workers:
        yield from itertools.starmap(function, jobs)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more than the cores
        loader = DataLoader(
            _Jobs(function),
            batch_size=None,
            sampler=jobs,
            num_workers=workers,
            collate_fn=_as_it_is,
            worker_init_fn=None if interruptible else _leave_signals_to_the_parent,
            pin_memory=torch.cuda.is_initialized(),
            generator=torch.Generator(),  # or it draws a seed from the model's generator
        )
        results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError | RunError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # if they ignore SIGTERM, exiting would wait for them forever


class _Jobs(Dataset):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __getitem__(self, job: tuple[Any, ...]) -> Any:
        try:
            return self.function(*job)
        except (InputError, RunError) as error:
            return error  # raised here, it would arrive wrapped in a traceback


def _as_it_is(result: Any) -> Any:
    return result


def _leave_signals_to_the_parent(worker: int) -> None:
    """Ignore the signals that a cluster sends, since a dead worker would abort the last save."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
