"""Scores many files, reusing a journal's finished rows and working in parallel where it can."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from compressai_runner.curves.result.image_sets import fingerprint
from compressai_runner.curves.result.result import Row
from compressai_runner.data.workers import prefetched, progress
from compressai_runner.media.item import Item
from compressai_runner.media.medium import Kept, subject_of
from compressai_runner.scoring.journal import Journal, set_subject, work_key
from compressai_runner.scoring.keeping import KeptFiles
from compressai_runner.scoring.scorer import Scorer, largest, machine_of
from compressai_runner.support.errors import blaming
from compressai_runner.support.memory import free_memory, require_memory


class Job(NamedTuple):
    """Holds the index of one of a scorer's codecs, an item for it, and where to keep its files."""

    point: int
    item: Any
    keep: Kept | None


def score_files(
    scorer: Scorer,
    items: Sequence[Any],
    journal: Journal,
    workers: int,
    starting: Callable[[int, int], None],
    keep: Path | None = None,
) -> None:
    """Give the scorer a row for each codec and item. Only those not in `journal` are measured.

    With a folder to `keep` files in, so are those whose files are not there yet. Before the
    work, `starting` is told how many rows are finished, and how many there are in all.
    """
    keys = [work_key(codec, scorer.metrics) for codec in scorer.codecs]
    pairs = zip(scorer.codecs, keys, strict=True)
    files = [KeptFiles(keep, codec, key, items) if keep else None for codec, key in pairs]
    # A codec that is named twice, and an image that is there twice, are scored once.
    jobs: dict[tuple[str, str, Kept | None], Job] = {}
    for (point, key), item in itertools.product(enumerate(keys), items):
        kept = folder.of(item) if (folder := files[point]) else None
        jobs.setdefault((key, scorer.medium.subject(item), kept), Job(point, item, kept))

    digests = [item.digest for item in items]
    subject = set_subject(fingerprint(digests))
    # A measure of the whole set needs the decoded images, which finished rows do not hold.
    unconcluded = {key for key in keys if scorer.sets.names and not journal.get(key, subject)}

    def is_done(job: Job) -> bool:
        folder = files[job.point]
        row = journal.get(keys[job.point], scorer.medium.subject(job.item))
        is_there = bool(row) and (not folder or folder.has(job.item))
        return is_there and keys[job.point] not in unconcluded

    left = [job for job in jobs.values() if not is_done(job)]
    for point, item, _ in left:
        with blaming(getattr(item, "path", item.name)):
            scorer.medium.check_size(scorer.codecs[point], item)
            require_memory(_scoring_memory(scorer, item), "scoring")
            for name, metric in scorer.metrics.items():
                if metric.device_memory:
                    needed = metric.device_memory(item.width * item.height)
                    require_memory(needed, name.upper(), scorer.device)
    for point in {job.point for job in left}:  # finished rows keep the machine that timed them
        earlier, here = journal.get(keys[point], "machine"), machine_of(scorer.codecs[point])
        machines = dict.fromkeys([*(earlier or here).split(" and "), here])
        journal.add(keys[point], "machine", " and ".join(machines))
    starting(done := len(jobs) - len(left), len(jobs))
    big = largest(items)
    size = f"{big.width}x{big.height}"
    for point, key in enumerate(keys):
        if not journal.get(key, size) and (counted := scorer.complexity(point, big)):
            journal.add(key, size, counted["complexity"])
        if counted := journal.get(key, size):
            scorer.settings[point] = {"complexity": counted, "complexity_size": size}
    waiting = Counter(job.point for job in left)
    with progress(None, total=len(jobs), initial=done, unit=scorer.medium.noun) as bar:
        for point, row in _rows(scorer, left, workers):
            journal.add(keys[point], subject_of(row), row)
            bar.update()
            waiting[point] -= 1
            if keys[point] in unconcluded and not waiting[point]:
                journal.add(keys[point], subject, scorer.sets.conclude(point, digests))
    if scorer.sets.names:
        scorer.sets.scores = {point: journal.get(key, subject) for point, key in enumerate(keys)}
    for key, folder, rows, settings in zip(keys, files, scorer.rows, scorer.settings, strict=True):
        settings |= {"key": key, "machine": journal.get(key, "machine")}
        if folder:
            settings["kept"] = folder.folder.name
        for item in items:
            own = {"name": item.name, "conversions": [*item.conversions]}
            rows.append(journal.get(key, scorer.medium.subject(item)) | own)


def _rows(scorer: Scorer, jobs: list[Job], workers: int) -> Iterator[tuple[int, Row]]:
    """Yield each job's row. The workers are processes, since some codecs hold the GIL."""
    # Networks and users' metrics run in this process, since they may use a GPU. A worker hands
    # the decoded image back for them, which it cannot do with a whole clip.
    here = [name for name, metric in scorer.metrics.items() if not metric.in_workers]
    shared = [job for job in jobs if scorer.codecs[job.point].worker_memory]
    if shared and not (here and scorer.medium.is_streamed):
        big = largest(job.item for job in shared)
        coding = max(scorer.codecs[job.point].worker_memory or 0 for job in shared)
        each = big.width * big.height * coding + _scoring_memory(scorer, big)
        workers = min(workers, len(shared), free_memory() // each)
        if workers > 1:
            jobs = [job for job in jobs if not scorer.codecs[job.point].worker_memory]
            yield from _in_workers(scorer, shared, here, workers)
    for point, item, keep in jobs:
        yield point, scorer.score(point, item, keep=keep).row


def _in_workers(
    scorer: Scorer, jobs: list[Job], here: list[str], workers: int
) -> Iterator[tuple[int, Row]]:
    # A scorer for each codec, so that a worker that is spawned is sent none of the learned ones.
    there = [name for name in scorer.metrics if name not in here]
    own = {n: Scorer([scorer.codecs[n]], there, "cpu") for n in {job.point for job in jobs}}
    work = functools.partial(_work, own, bool(here))
    with contextlib.closing(prefetched(work, jobs, workers, interruptible=True)) as outcomes:
        for (point, item, _), (row, decoded) in zip(jobs, outcomes, strict=True):
            if here:
                pair = scorer.medium.show(item).pixels, torch.from_numpy(decoded)
                row |= {name: metric(*pair) for name, metric in scorer.functions(here).items()}
                scorer.sets.add(point, item, pair[1])
            yield point, row


def _work(
    scorers: dict[int, Scorer], with_pixels: bool, point: int, item: Item, keep: Kept | None
) -> tuple[Row, Any]:
    row, decoded = scorers[point].score(0, item, keep=keep)
    return row, decoded.numpy() if with_pixels else None


def _scoring_memory(scorer: Scorer, item: Item) -> int:
    """Estimate the bytes that scoring takes. A user's metric counts as much as a whole MS-SSIM."""
    area = item.width * item.height * scorer.medium.samples.rgb_images
    if all(area > metric.in_strips_above for metric in scorer.metrics.values()):
        return area * (70 if scorer.medium.is_streamed else 40)
    return area * 300
