"""Measures a standard codec on the images of a result, and keeps that curve in the one cache.

Runs and studies copy the curves that they show into their folders, so that those are whole on any
machine. Torch is imported only once there is something to measure or to check.
"""

import contextlib
import hashlib
import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compressai_runner.curves.result import exact
from compressai_runner.curves.result.image_sets import OtherImages
from compressai_runner.curves.result.measures import axis_of
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.media.folders import list_images
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import say, warn
from compressai_runner.support.environment import REFERENCE, expanded
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import CACHE_VARIABLE, cache_folder, locked, slug, write_json

#: They code faster than MS-SSIM scores, so they are measured in no more metrics than are asked for.
QUICK = ("jpeg", "webp", "x264", "x265")
# These two always mean the same, so a kept curve of theirs is taken without waiting for torch.
_FIXED_CODECS = ("jpeg", "webp")
# Other metrics depend on code or weights that may have changed, which only a journal can tell.
_FIXED_METRICS = ("psnr", "ms-ssim", "max-error", "spectral-angle")


class NotAtHand(OtherImages):
    """A result's images are not where it says, or are no longer the same."""


@dataclass(frozen=True)
class Resources:
    """What a caller offers for measuring. By default, all cores and the result's own files."""

    #: Yields the images, for a result whose own are no whole files, such as a Dataset's.
    items: Callable[[], Iterable[Any]] | None = None
    workers: int | None = None
    #: Where the networks of perceptual metrics run.
    device: Any = None


def measured(
    source: str, like: Result, metrics: Collection[str], resources: Resources | None = None
) -> Result:
    """Return a standard codec's curve on the images of `like`. Only missing rows are measured.

    If the images are not at hand, a kept curve with some of the metrics will do. Otherwise
    NotAtHand is raised.
    """
    key = hashlib.sha256(repr((source, *like.conditions)).encode()).hexdigest()
    file = cache_folder() / "anchors" / f"{slug(source)[:40]}-{key[:12]}.json"
    wanted, resources = {*map(axis_of, metrics)}, resources or Resources()
    # Each run has a copy, so they are read only until one will do.
    kept, again = itertools.tee(_kept(source, like, [file, *_copies(source, like)]))
    found = next((curve for curve in kept if wanted <= {*curve.metrics}), None)
    if not (found and _needs_no_work(found, source, like, wanted)):
        try:
            items = _items(like, resources)
        except NotAtHand:
            found = found or next((curve for curve in again if wanted & {*curve.metrics}), None)
            if not found:
                raise
        else:
            found = _measure(source, like, wanted, items, file, resources)
    # The origin goes into a paper's tables, so it is not the cache's path.
    origin = f"{source}, measured on the same images"
    return replace(found, origin=origin, is_anchor=True)


def keep_copy(curve: Result, file: Path) -> None:
    """Write a measured curve into a run's or a study's folder, unless it is there already."""
    with contextlib.suppress(InputError):
        if read_result(file).points == curve.points:
            return
    write_json(file, curve.as_json())


def _copies(source: str, like: Result) -> Iterator[Path]:
    """Yield the files in which a result's runs and their studies may have a copy of the curve."""
    for run in like.runs:
        yield RunFolder(run).reference(str(like.images.loader), source)
    pattern = f"results/anchors/{slug(source)}-{str(like.images.fingerprint)[:12]}*.json"
    for study in dict.fromkeys(run.absolute().parent for run in like.runs):
        yield from sorted(study.glob(pattern))


def _kept(source: str, like: Result, files: Iterable[Path]) -> Iterator[Result]:
    """Yield the curves in these files that are of the same images, and of what `source` means."""
    for file in files:
        try:
            curve = read_result(file)
        except InputError:  # absent or damaged, and so measured anew
            continue
        if curve.is_measured_like(like) and (source in _FIXED_CODECS or _is_of(curve, source)):
            yield curve


def _is_of(kept: Result, source: str) -> bool:
    from compressai_runner.media.kinds import medium_of
    from compressai_runner.scoring.references import is_of, reference_codecs

    return is_of(kept, reference_codecs(source, medium_of(kept)))


def _needs_no_work(kept: Result, source: str, like: Result, wanted: set[str]) -> bool:
    if not all(metric.startswith(_FIXED_METRICS) for metric in wanted):
        return False
    if "left_out" not in kept.protocol and exact.note(like):  # it counts blank pictures
        return False
    if source in _FIXED_CODECS:
        return True
    from compressai_runner.media.kinds import medium_of
    from compressai_runner.scoring.references import is_unchanged, reference_codecs

    return is_unchanged(kept, reference_codecs(source, medium_of(kept)))


def _measure(
    source: str,
    like: Result,
    wanted: set[str],
    items: Sequence[Any],
    file: Path,
    resources: Resources,
) -> Result:
    # Slow imports, which comparing two files never needs.
    from compressai_runner.data.workers import cores
    from compressai_runner.media.kinds import medium_of
    from compressai_runner.scoring.jobs import score_files
    from compressai_runner.scoring.journal import Journal
    from compressai_runner.scoring.metrics import METRICS
    from compressai_runner.scoring.references import identity_of, reference_codecs
    from compressai_runner.scoring.scorer import Scorer

    def starting(done: int, total: int) -> None:
        if done < total:
            say(f"Measuring {source} on {like.images.counted}. The curve is kept in {file}")

    codecs = reference_codecs(source, medium := medium_of(like))
    if codecs[0].medium.noun != medium.noun:
        raise OtherImages(f"{source} does not code {medium.kind}, which {like.name} is of.")
    for codec in codecs:
        codec.origin = {**codec.origin, "identity": identity_of(codec)}
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(file.with_name(f".{file.name}.lock"), wait=True))
        except OSError as error:  # as with a read-only home on a cluster
            cure = f"Set {CACHE_VARIABLE} to another folder"
            warn(f"{source} is not kept in {file.parent}: {error.strerror}. {cure}")
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), file.name)
        try:
            wanted = wanted | {*read_result(file).metrics}
        except InputError:
            file.unlink(missing_ok=True)
        names = [name for name in METRICS if axis_of(name) in wanted]
        if source not in QUICK:
            names += METRICS.chosen(None)
        scorer = Scorer(codecs, names or ["psnr-rgb"], resources.device, **medium.options)
        score_files(scorer, items, journal := Journal(file), resources.workers or cores(), starting)
        curve = scorer.result(codecs[0].origin["label"], _folder_of(items))
        if not curve.is_measured_like(like):
            raise InputError("the loader gives other images each time it is read.")
        write_json(file, curve.as_json())
        journal.discard()
        return read_result(file)


def _folder_of(items: Sequence[Any]) -> Path | None:
    if not hasattr(items[0], "path"):
        return None
    return Path(items[0].path).absolute().parents[items[0].name.count("/")]


def _items(like: Result, resources: Resources) -> Sequence[Any]:
    """Open the files that a result was measured on or, failing that, take the caller's images."""
    try:
        rows = like.points[0].rows
        if not (rows and like.images.path):
            raise NotAtHand(f"{like.origin} does not say where its {like.images.noun}s are.")
        files = [file_of(like, row["name"]) for row in rows]
        from compressai_runner.data.workers import progress
        from compressai_runner.media.kinds import medium_of

        pairs = progress(list(zip(files, rows, strict=True)), "reading", unit=" files")
        return [opened(medium_of(like), file, row) for file, row in pairs]
    except NotAtHand:
        if resources.items is None:
            raise
        return list(resources.items())


def file_of(curve: Result, name: str) -> Path:
    """Return the file of one of a curve's images, or raise NotAtHand if it is gone."""
    path = expanded(str(curve.images.path))
    if unset := REFERENCE.search(path):
        raise NotAtHand(f"the {curve.images.noun}s are in {curve.images.path}. Export {unset[1]}.")
    root = Path(os.path.normpath(path))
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
        if (item := medium.open(file, row["name"], row.get("listed"))).digest == row.get("digest"):
            return item
    raise NotAtHand(f"{file} is no longer the {medium.noun} that was measured.")
