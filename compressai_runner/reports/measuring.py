"""Measures a standard codec on the images of a result, and keeps that curve for the next time.

Torch is imported only once there is something to measure.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.curves.image_sets import OtherImages
from compressai_runner.curves.measures import axis_of
from compressai_runner.curves.result import Result
from compressai_runner.curves.result_file import read_result
from compressai_runner.media.folders import list_images
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import cache_folder, locked, slug, write_json

#: They code faster than MS-SSIM scores, so they are measured in no more metrics than are asked for.
QUICK = ("jpeg", "webp")


class NotAtHand(OtherImages):
    """A result's images are not where it says, or are no longer the same."""


def measured(source: str, like: Result, metrics: Collection[str]) -> Result:
    """Return a standard codec's curve on the images of `like`. Only missing rows are measured.

    If the images are not at hand, a curve that was kept will do. Otherwise NotAtHand is raised.
    """
    key = hashlib.sha256(repr((source, *like.conditions)).encode()).hexdigest()
    file = cache_folder() / "anchors" / f"{slug(source)[:40]}-{key[:12]}.json"
    kept = _read(file, source) if file.exists() else None
    try:
        items = _items(like)
    except NotAtHand:
        if kept and {*metrics} & {*kept.metrics} and _is_current(kept, source):
            return kept
        raise
    # Slow imports, which comparing two files never needs.
    from compressai_runner.data.workers import cores
    from compressai_runner.media.kinds import medium_of
    from compressai_runner.scoring.jobs import score_files
    from compressai_runner.scoring.journal import Journal
    from compressai_runner.scoring.metrics import METRICS, is_perceptual
    from compressai_runner.scoring.references import reference_codecs
    from compressai_runner.scoring.scorer import Scorer

    codecs = reference_codecs(source, medium := medium_of(like))
    if codecs[0].medium.noun != medium.noun:
        raise OtherImages(f"{source} does not code {medium.kind}, which {like.name} is of.")
    wanted = {*metrics, *(kept.metrics if kept else ())}
    names = [m for m in METRICS if source.lower() not in QUICK or axis_of(m) in wanted]
    names += filter(is_perceptual, wanted)
    scorer = Scorer(codecs, names or ["psnr-rgb"], **medium.options)

    def starting(done: int, total: int) -> None:
        if done < total:
            say(f"Measuring {source} on {like.images.counted}. The curve is kept in {file}")

    with locked(file.with_name(f".{file.name}.lock"), wait=True):
        score_files(scorer, items, journal := Journal(file), cores(), starting)
        folder = Path(items[0].path).parents[items[0].name.count("/")]
        write_json(file, scorer.result(codecs[0].origin["label"], folder).as_json())
        journal.discard()
    return _read(file, source)


def _is_current(kept: Result, source: str) -> bool:
    """Return whether a source still means a kept curve's codec. Its template may have changed."""
    from compressai_runner.media.kinds import medium_of
    from compressai_runner.scoring.references import is_of, reference_codecs

    return is_of(kept, reference_codecs(source, medium_of(kept)), ())


def _read(file: Path, source: str) -> Result:
    """Read a kept curve. Its origin goes into a paper's tables, so that is not the cache's path."""
    return replace(read_result(file), origin=f"{source}, measured on the same images")


def _items(like: Result) -> Sequence[Any]:
    rows = like.points[0].rows
    if not (rows and like.images.path):
        raise NotAtHand(f"{like.origin} does not say where its {like.images.noun}s are.")
    files = [file_of(like, row["name"]) for row in rows]
    from compressai_runner.data.workers import progress
    from compressai_runner.media.kinds import medium_of

    pairs = progress(list(zip(files, rows, strict=True)), "reading", unit=" files")
    return [opened(medium_of(like), file, row) for file, row in pairs]


def file_of(curve: Result, name: str) -> Path:
    """Return the file of one of a curve's images, or raise NotAtHand if it is gone."""
    root = Path(str(curve.images.path))
    # A run may have only its loader's `path`, which may be a split's parent or the sample photos.
    if curve.runs and not os.path.exists(root / name):
        with contextlib.suppress(InputError):
            root = list_images(str(root), "infer", curve.images.split).root
    if not os.path.exists(root / name):
        raise NotAtHand(f"{root / name} is gone.")
    return root / name


def opened(medium: Any, file: Path, row: dict[str, Any]) -> Any:
    """Open an item's file, or raise NotAtHand if it is no longer what the row was measured on."""
    with contextlib.suppress(InputError, ValueError):
        if (item := medium.open(file, row["name"])).digest == row.get("digest"):
            return item
    raise NotAtHand(f"{file} is no longer the {medium.noun} that was measured.")
