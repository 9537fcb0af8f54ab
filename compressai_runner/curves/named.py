"""Reads the curves that a user names: a file, a run, a folder of runs or a published anchor.

A name may end in `@SET`, which chooses a standard set, or says which one a file was measured on. It
may also end in `@LOADER` or `@CURVE`, which choose among a run's results or a file's curves.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compressai_runner.curves import anchors
from compressai_runner.curves.curve_files import read_curve_file
from compressai_runner.curves.headings import Columns
from compressai_runner.curves.image_sets import ImageSet, OtherImages, may_be
from compressai_runner.curves.result import Result
from compressai_runner.curves.runs import joined, run_curves
from compressai_runner.curves.seeds import over_seeds
from compressai_runner.curves.sets import SETS, set_called, set_named_in
from compressai_runner.store.runs import find_runs, is_summary
from compressai_runner.support.console import listed, warn
from compressai_runner.support.errors import InputError, closest
from compressai_runner.support.files import typed_path


def read_curves(names: Sequence[str | Path], columns: Columns | None = None) -> list[Result]:
    """Read the named curves in order, and join those that differ only in lambda or seed."""
    return _joined([curve for name in names for curve in _read(name, columns or Columns())])


def called(curves: Sequence[Result], name: str) -> list[Result]:
    """Return the curves that have this name, in any letter case if none has it exactly."""
    wanted = "".join(name.lower().split())
    alike = [curve for curve in curves if "".join(curve.name.lower().split()) == wanted]
    return [curve for curve in alike if curve.name == name] or alike


def bare_anchor(name: str | Path) -> str | None:
    """Return `name` in lower case if it is a published anchor without `@SET`, or else None.

    The anchor wins over a folder of the same name, so write `./vtm` for that folder.
    """
    return (
        name.lower() if isinstance(name, str) and name.lower() in anchors.anchor_names() else None
    )


def _joined(curves: list[Result]) -> list[Result]:
    places: dict[object, int] = {}
    for place, curve in enumerate(curves):
        places.setdefault(curve.runs[:1] or curve.origin, place)
    found = [curve for curve in curves if curve.is_joined]
    found += joined([curve for curve in curves if curve.runs and not curve.is_joined])
    found += over_seeds([curve for curve in curves if not curve.runs])
    return sorted(found, key=lambda c: places[c.runs[:1] or (c.seeds or [c])[0].origin])


def _read(name: str | Path, columns: Columns) -> list[Result]:
    if anchor := bare_anchor(name):
        return anchors.anchors_called(anchor)
    path = typed_path(name)
    if os.path.isdir(path):
        return _runs_in(path)
    if os.path.exists(path):
        return read_curve_file(path, anchors.published_sets(), columns)
    base, at, tag = str(name).rpartition("@")
    if at and base and (os.path.exists(typed_path(base)) or "/" not in tag):
        return _chosen(_read(base, columns), tag, base)
    near = closest(str(name), anchors.anchor_names())
    cure = f"Did you mean '{near}'?" if near else "`bdrate --list` shows the anchors."
    raise InputError(f"there is no file, run or anchor '{name}'. {cure}")


def _runs_in(path: Path) -> list[Result]:
    found = {f.path: run_curves(f) for f in find_runs(path) if not is_summary(f)}
    if not found:
        raise InputError(f"{path} holds no runs. Name result files or run folders.")
    if not any(found.values()):
        raise InputError(f"{path} has no results yet. Add an `infer` loader, or use `evaluate`.")
    for run in (run for run, curves in found.items() if not curves):
        warn(f"{run} has no results yet, and is left out")
    return [curve for curves in found.values() for curve in curves]


def _chosen(curves: list[Result], tag: str, base: str) -> list[Result]:
    """Return the curves that the word after an `@` means: a loader's, one by name, or a set's."""
    if by_loader := [curve for curve in curves if curve.images.loader == tag]:
        return by_loader
    whole = _joined(curves)
    is_set = set_named_in(tag)
    if (by_name := called(whole, tag)) and not (is_set and len(whole) == 1):
        return by_name
    names = list(dict.fromkeys(curve.name for curve in whole))
    if not is_set and len(names) > 1:
        raise InputError(f"{base} has no curve or set '{tag}'. Its curves are: {listed(names)}.")
    name = set_called(tag)
    # The set that the user names overrides a guess, unless that tells the file's curves apart.
    if len({curve.images for curve in curves}) == 1 and curves[0].images.is_guessed:
        curves = [replace(curve, images=ImageSet()) for curve in curves]
    if not (fitting := [curve for curve in curves if may_be(curve.images, name)]):
        sets = ", ".join(dict.fromkeys(str(curve.images) for curve in curves))
        raise OtherImages(f"{base} was measured on {sets}, which is not {SETS[name].title}.")
    return [
        c
        if c.images.standard
        else replace(c, images=replace(c.images, standard=name, grounds="user", claim=None))
        for c in fitting
    ]
