"""Runs jobs on images in worker processes, ahead of the loop, and shows their progress."""

import atexit
import contextlib
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from compressai_runner.data.worker_process import Worker, WorkerDied
from compressai_runner.support.console import warn
from compressai_runner.support.errors import RunError
from compressai_runner.support.notebook import CellBar, in_jupyter

JOBS_AHEAD = 2  # for each worker
_MAX_DEATHS_IN_A_ROW = 4
_RESULTS_THAT_END_A_ROW = 10
_SECONDS_TO_END = 1.0


def cores() -> int:
    """Return the number of CPU cores that this process may use."""
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found or 1


def workers_for(chosen: int | None, few_images: bool = False) -> int:
    """Return a loader's number of workers: by default, the cores that one rank can spare."""
    if chosen is not None or few_images:
        return chosen or 0
    return max(0, min(8, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))


def progress(items: Iterable[Any] | None, title: str | None = None, **options: Any) -> tqdm:
    """Return a progress bar that is silent for quick work, and updates a log file every 30 s."""
    is_watched = in_jupyter() or sys.stderr.isatty()
    pace = {"delay": 2} if is_watched else {"delay": 5, "mininterval": 30, "maxinterval": 60}
    bar = CellBar if in_jupyter() else tqdm
    return bar(iterable=items, desc=title, leave=False, **{"unit": " images"} | pace | options)


def prefetched(
    function: Callable[..., Any],
    jobs: Iterable[tuple[Any, ...]],
    workers: int,
    *,
    interruptible: bool = False,
) -> Generator[Any, None, None]:
    """Yield `function(*job)` for each job in order, computed ahead in `workers` processes.

    The workers take one thread each, look ahead only a little, and end with this process. They
    ignore signals unless `interruptible`, which long jobs should set. If one dies, all are started
    again and repeat the open jobs, so a job must be safe to repeat.
    """
    if not workers:
        yield from itertools.starmap(function, jobs)
        return
    jobs, open_jobs = iter(jobs), deque[tuple[Any, ...]]()
    deaths = 0
    while True:
        given = 0
        try:
            with _started(function, workers, interruptible) as pool:
                for result in _results(pool, jobs, open_jobs):
                    given += 1
                    yield result
            return
        except WorkerDied as cause:
            deaths = 1 if given >= _RESULTS_THAT_END_A_ROW else deaths + 1
            if deaths == _MAX_DEATHS_IN_A_ROW:
                raise RunError(
                    f"a worker process died {deaths} times in a row, last with {cause}. If memory "
                    "ran out, lower `workers`. With 0, a crash happens in the main process, where "
                    "PYTHONFAULTHANDLER=1 shows its place."
                ) from None
            warn(f"a worker process died ({cause}). The workers start again, and nothing is lost")


def _results(
    pool: list[Worker], jobs: Iterator[tuple[Any, ...]], open_jobs: deque[tuple[Any, ...]]
) -> Iterator[Any]:
    """Yield the results of `open_jobs` and then of `jobs`. A job is open until it has a result."""
    takers = itertools.cycle(pool)
    for job in open_jobs:
        next(takers).submit(job)

    def submit_more() -> None:
        for job in itertools.islice(jobs, JOBS_AHEAD * len(pool) - len(open_jobs)):
            open_jobs.append(job)
            next(takers).submit(job)

    submit_more()
    for worker in itertools.cycle(pool):
        if not open_jobs:
            return
        result = worker.result()
        open_jobs.popleft()
        submit_more()
        yield result


@contextlib.contextmanager
def _started(
    function: Callable[..., Any], count: int, interruptible: bool
) -> Iterator[list[Worker]]:
    pool: list[Worker] = []
    owner = os.getpid()

    def stop() -> None:
        if os.getpid() != owner:  # a fork has collected its copy of the generator
            return
        for worker in pool:
            worker.dismiss()
        deadline = time.monotonic() + _SECONDS_TO_END
        while pool:
            pool.pop().join(max(0, deadline - time.monotonic()))

    atexit.register(stop)  # multiprocessing would send them SIGTERM, and wait for ever
    try:
        for _ in range(count):
            pool.append(Worker(function, interruptible))
        yield pool
    finally:
        stop()
        atexit.unregister(stop)
