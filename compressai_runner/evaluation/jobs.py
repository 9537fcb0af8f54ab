"""Scores (codec, image) pairs, in this process or in one for each core."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from compressai_runner.codecs.codec import Codec
from compressai_runner.data.clips import Clip
from compressai_runner.data.reading import digest, read_image
from compressai_runner.evaluation.evaluator import Evaluator, Row
from compressai_runner.evaluation.metrics import BUILT_IN, measure
from compressai_runner.support.errors import InputError, RunError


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
    try:
        picture = read_image(root / name, name)
    except InputError as error:
        raise InputError(f"{error}. Mend or remove it: every image must be scored.") from None
    _, height, width = picture.pixels.shape
    return Entry(root / name, name, width, height, digest(picture.pixels), picture.conversions)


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
    work: Any = _Work(jobs, [name for name in metrics if name in BUILT_IN], bool(here))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        # A DataLoader's workers take one thread each, look ahead only a little, and end with us.
        options: Any = {"batch_size": None, "collate_fn": _as_it_is, "num_workers": workers}
        outcomes = iter(DataLoader(work, generator=torch.Generator(), **options))
    for (_, entry), outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, Exception):
            raise outcome
        row, decoded = outcome
        if here:
            row |= measure(here, read_image(entry.path).pixels, torch.from_numpy(decoded))
        yield row


class _Work:
    def __init__(
        self, jobs: Sequence[tuple[Codec, Subject]], metrics: list[str], with_pixels: bool
    ) -> None:
        evaluators = {codec: Evaluator(codec, metrics) for codec, _ in jobs}
        self._jobs = [(evaluators[codec], entry) for codec, entry in jobs]
        self._with_pixels = with_pixels

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, index: int) -> Any:
        try:
            row, decoded = score(*self._jobs[index])
        except (InputError, RunError) as error:  # raised, it would arrive with a traceback as text
            return error
        return row, decoded.numpy() if self._with_pixels else None


def _as_it_is(value: Any) -> Any:
    return value
