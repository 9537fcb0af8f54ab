"""Reads the curves that a user names: a file, a run, a folder of runs or a published anchor.

A name may end in `@SET`, which chooses a standard set, or says which one a file was measured on. It
may also end in `@LOADER`, which chooses one of a run's inference loaders.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compressai_runner.curves import anchors
from compressai_runner.curves.image_sets import ImageSet, OtherImages, check_same, may_be, may_match
from compressai_runner.curves.result import Result
from compressai_runner.curves.result_file import read_result
from compressai_runner.curves.runs import joined, run_curves
from compressai_runner.curves.sets import SETS, set_called
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import find_runs
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, closest
from compressai_runner.support.files import typed_path


def read_curves(names: Sequence[str | Path]) -> list[Result]:
    """Read the named curves in order, and join runs that differ only in lambda into one curve."""
    curves = [curve for name in names for curve in _read(name)]
    order = [curve.runs[:1] or curve.origin for curve in curves]
    found = joined([c for c in curves if c.runs]) + [c for c in curves if not c.runs]
    return sorted(found, key=lambda curve: order.index(curve.runs[:1] or curve.origin))


def bare_anchor(name: str | Path) -> str | None:
    """Return `name` in lower case if it is a published anchor without `@SET`, or else None.

    The anchor wins over a folder of the same name, so write `./vtm` for that folder.
    """
    return (
        name.lower() if isinstance(name, str) and name.lower() in anchors.anchor_names() else None
    )


def candidates(name: str | Path) -> list[Result]:
    """Read the curves that an anchor's name may mean. A bare published anchor gives none here."""
    return [] if bare_anchor(name) else read_curves([name])


def anchors_for(name: str | Path, tests: Sequence[Result]) -> list[list[Result] | OtherImages]:
    """For each test curve, return the curves that `name` means on its images, or why none does.

    If it fits none of them, the first of those reasons is raised.
    """
    among, found = candidates(name), list[list[Result] | OtherImages]()
    for test in tests:
        try:
            found.append(_choose(name, among, test))
        except OtherImages as refusal:
            found.append(refusal)
    if isinstance(first := found[0], OtherImages) and not any(type(f) is list for f in found):
        raise first
    return found


def _choose(name: str | Path, among: Sequence[Result], test: Result) -> list[Result]:
    """Return the curves that `name` means on the images of `test`, or raise OtherImages."""
    if anchor := bare_anchor(name):
        if anchor not in anchors.anchors_on(test.images):
            for run in test.runs:  # a run measures JPEG and WebP on its own images
                file = RunFolder(run).reference(str(test.images.loader), anchor)
                if file.exists() and may_match((own := read_result(file)).images, test.images):
                    return [own]
        return [anchors.anchor_for(anchor, test)]
    fitting = [curve for curve in among if may_match(curve.images, test.images)]
    if not fitting:
        check_same([(str(name), among[0].images), (test.origin, test.images)])
    return fitting


def _read(name: str | Path) -> list[Result]:
    if anchor := bare_anchor(name):
        return anchors.anchors_called(anchor)
    path = typed_path(name)
    if os.path.isdir(path):
        return _runs_in(path)
    if os.path.exists(path):
        return [read_result(path, anchors.published_sets())]
    base, at, tag = str(name).rpartition("@")
    if at and base and "/" not in tag:
        return _of_set(_read(base), tag, base)
    near = closest(str(name), anchors.anchor_names())
    cure = f"Did you mean '{near}'?" if near else "`bdrate --list` shows the anchors."
    raise InputError(f"there is no file, run or anchor '{name}'. {cure}")


def _runs_in(path: Path) -> list[Result]:
    found = {folder.path: run_curves(folder) for folder in find_runs(path)}
    if not found:
        raise InputError(f"{path} holds no runs. Name result files or run folders.")
    if not any(found.values()):
        raise InputError(f"{path} has no results yet. Add an `infer` loader, or use `evaluate`.")
    for run in (run for run, curves in found.items() if not curves):
        warn(f"{run} has no results yet, and is left out")
    return [curve for curves in found.values() for curve in curves]


def _of_set(curves: list[Result], tag: str, base: str) -> list[Result]:
    if by_loader := [curve for curve in curves if curve.images.loader == tag]:
        return by_loader
    name = set_called(tag)
    # The set that the user names overrides one that was guessed from a file's path.
    curves = [replace(c, images=ImageSet()) if c.images.grounds == "path" else c for c in curves]
    if not (fitting := [curve for curve in curves if may_be(curve.images, name)]):
        sets = ", ".join(dict.fromkeys(str(curve.images) for curve in curves))
        raise OtherImages(f"{base} was measured on {sets}, which is not {SETS[name].title}.")
    return [
        c
        if c.images.standard
        else replace(c, images=replace(c.images, standard=name, grounds="user"))
        for c in fitting
    ]
