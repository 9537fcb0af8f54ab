"""Scores (codec, image) pairs, in this process or in one for each core."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from compressai_runner.codecs.codec import Codec
from compressai_runner.data.workers import prefetched
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.images.reading import read_image
from compressai_runner.media.medium import for_scoring
from compressai_runner.scoring.evaluator import Evaluator, Row
from compressai_runner.scoring.metrics import BUILT_IN, measure
from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class Entry:
    """What is known of an image without holding its pixels."""

    path: Path
    name: str
    width: int
    height: int
    digest: str
    conversions: tuple[str, ...]


Subject = Entry | Clip


def survey(root: Path, name: str) -> Entry:
    with for_scoring():
        picture = read_image(root / name, name)
    _, height, width = picture.pixels.shape
    return Entry(root / name, name, width, height, picture.digest, picture.conversions)


def score(evaluator: Evaluator, entry: Subject) -> tuple[Row, torch.Tensor]:
    if isinstance(entry, Clip):
        return evaluator.score(entry)
    row, decoded = evaluator.score(read_image(entry.path, entry.name))
    if row["digest"] != entry.digest:
        raise InputError(f"{entry.path} changed during the evaluation. Run the command again.")
    return row, decoded


def in_workers(
    jobs: Sequence[tuple[Codec, Subject]], metrics: Sequence[str], workers: int
) -> Iterator[Row]:
    """Rows in the jobs' order. Processes, since some of Pillow's codecs hold Python's lock.

    Users' metrics run here and not in the workers: they may hold a network on a GPU.
    """
    here = [name for name in metrics if name not in BUILT_IN]
    there = [name for name in metrics if name in BUILT_IN]
    evaluators = {codec: Evaluator(codec, there) for codec, _ in jobs}
    work = partial(_work, [(evaluators[codec], entry) for codec, entry in jobs], bool(here))
    outcomes = prefetched(work, ((n,) for n in range(len(jobs))), workers, interruptible=True)
    with contextlib.closing(outcomes):
        for (_, entry), (row, decoded) in zip(jobs, outcomes, strict=True):
            if here:
                row |= measure(here, read_image(entry.path).pixels, torch.from_numpy(decoded))
            yield row


def _work(jobs: list[tuple[Evaluator, Subject]], with_pixels: bool, index: int) -> tuple[Row, Any]:
    row, decoded = score(*jobs[index])
    return row, decoded.numpy() if with_pixels else None
