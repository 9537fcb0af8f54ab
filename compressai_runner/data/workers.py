"""Runs loading jobs ahead of the loop, in worker processes."""

import itertools
import os
import signal
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from compressai_runner.support.errors import InputError


def cores() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found or 1


def spare_cores() -> int:
    """Those that one rank can give to loading, beside its training."""
    return max(0, min(8, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))


def prefetched(
    function: Callable[..., Any], jobs: Iterable[tuple[Any, ...]], workers: int
) -> Generator[Any, None, None]:
    """`function(*job)` for each job, in order."""
    if not workers:
        yield from itertools.starmap(function, jobs)
        return
    loader = DataLoader(
        _Jobs(function),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_as_it_is,
        worker_init_fn=_leave_signals_to_the_parent,
        pin_memory=torch.cuda.is_initialized(),
        generator=torch.Generator(),  # or it draws a seed from the model's generator
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    finally:
        results._shutdown_workers()  # they ignore SIGTERM, so exiting would wait for them forever


class _Jobs(Dataset):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __getitem__(self, job: tuple[Any, ...]) -> Any:
        try:
            return self.function(*job)
        except InputError as error:
            return error  # raised here, it would arrive wrapped in a traceback


def _as_it_is(result: Any) -> Any:
    return result


def _leave_signals_to_the_parent(worker: int) -> None:
    """A cluster signals every process of a job. A worker that died would abort the last save."""
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
