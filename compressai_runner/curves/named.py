"""Reads the curves that a user names: a file, a run, a folder of runs or a published anchor.

A name may end in `@SET`, which chooses a standard set, or says which one a file was measured on. It
may also end in `@LOADER`, `@FOLDER` or `@CURVE`, which choose among the curves of runs or a file.
`TITLE=` in front gives them another name.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from compressai_runner.curves import anchors
from compressai_runner.curves.of_runs.curves import run_curves
from compressai_runner.curves.of_runs.seeds import over_seeds
from compressai_runner.curves.read.curve_files import read_curve_file
from compressai_runner.curves.read.headings import Columns
from compressai_runner.curves.result.image_sets import ImageSet, OtherImages, may_be
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.sets import SETS, set_named_in
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, closest, suggest
from compressai_runner.support.files import typed_path


def read_curves(names: Sequence[str | Path], columns: Columns | None = None) -> list[Result]:
    """Read the named curves in order, and join those that differ only in lambda or seed.

    Folders with the same title and `@` ending are read together, as they may be of one curve.
    """
    groups: dict[tuple[int | None, str | None, str | None], list[str | Path]] = {}
    for place, name in enumerate(names):
        title, source = split_title(name)
        base, tag = _without_tag(source)
        groups.setdefault((None if _is_folder(base) else place, tag, title), []).append(base)
    curves = []
    for (_, tag, title), bases in groups.items():
        curves += _titled(_read(bases, tag, columns or Columns()), title)
    places: dict[str, int] = {}
    for place, curve in enumerate(curves):
        places.setdefault(curve.origin, place)
    of_runs = [curve for curve in curves if curve.runs]
    found = of_runs + over_seeds([curve for curve in curves if not curve.runs])
    return sorted(found, key=lambda c: places[(c if c.runs or not c.seeds else c.seeds[0]).origin])


def split_title(name: str | Path) -> tuple[str | None, str | Path]:
    """Split `TITLE=FILE` at the first `=` that a file or a folder follows. Paths may hold one."""

    def is_source(text: str) -> bool:
        parts = text.split("@")
        paths = ("@".join(parts[: n + 1]) for n in range(len(parts)))
        return any(path and os.path.exists(typed_path(path)) for path in paths)

    if isinstance(name, str) and not is_source(name):
        for found in re.finditer("=", name):
            if (title := name[: found.start()].strip()) and is_source(name[found.end() :]):
                return title, name[found.end() :]
    return None, name


def _titled(curves: list[Result], title: str | None) -> list[Result]:
    """Give curves a title. If they had several names, it goes in front of each."""
    if not title:
        return curves
    are_several = len({curve.name for curve in over_seeds(curves)}) > 1
    found = []
    for curve in curves:
        name = f"{title}, {curve.name}" if are_several else title
        seeds = (replace(s, name=s.name.replace(curve.name, name, 1)) for s in curve.seeds)
        found.append(replace(curve, name=name, seeds=(*seeds,)))
    return found


def called(curves: Sequence[Result], name: str) -> list[Result]:
    """Return the curves that have this name, in any letter case if none has it exactly."""
    wanted = "".join(name.lower().split())
    alike = [curve for curve in curves if "".join(curve.name.lower().split()) == wanted]
    return [curve for curve in alike if curve.name == name] or alike


def bare_anchor(name: str | Path) -> str | None:
    """Return `name` in lower case if it is a published anchor without `@SET`, or else None.

    The anchor wins over a folder of the same name, so write `./vtm` for that folder.
    """
    is_anchor = isinstance(name, str) and name.lower() in anchors.anchor_names()
    return str(name).lower() if is_anchor else None


def _is_folder(name: str | Path) -> bool:
    return not bare_anchor(name) and os.path.isdir(typed_path(name))


def _without_tag(name: str | Path) -> tuple[str | Path, str | None]:
    """Split a name at its last `@`, unless it is a path as it stands."""
    base, _, tag = str(name).rpartition("@")
    if not base or os.path.exists(typed_path(name)):
        return name, None
    return (base, tag) if os.path.exists(typed_path(base)) or "/" not in tag else (name, None)


def _read(names: list[str | Path], tag: str | None, columns: Columns) -> list[Result]:
    """Read one name or several folders, and choose among their curves by the tag."""
    name, path = names[0], typed_path(names[0])
    if anchor := bare_anchor(name):
        curves = anchors.anchors_called(anchor)
    elif _is_folder(name):
        curves = run_curves([*map(typed_path, names)], tag)
    elif os.path.exists(path):
        curves = read_curve_file(path, anchors.published_sets(), columns)
    elif (parts := _without_tag(name))[1]:
        curves = _read([parts[0]], parts[1], columns)
    else:
        near = closest(str(name), anchors.anchor_names())
        cure = f"Did you mean '{near}'?" if near else "`bdrate --list` shows the anchors."
        raise InputError(f"there is no file, run or anchor '{name}'. {cure}")
    return curves if tag is None else _chosen(curves, tag, listed([*map(str, names)]))


def _chosen(curves: list[Result], tag: str, base: str) -> list[Result]:
    """Return the curves that the word after an `@` means: a loader's, one by name, or a set's."""
    if by_images := [c for c in curves if tag in (c.images.loader, c.images.claim)]:
        return by_images
    if by_folder := [curve for curve in curves if curve.runs and curve.images.title == tag]:
        return by_folder
    whole = curves if curves[0].runs else over_seeds(curves)
    name = set_named_in(tag)
    if (by_name := called(whole, tag)) and not (name and len(whole) == 1):
        return by_name
    names = list(dict.fromkeys(curve.name for curve in whole))
    if not name and len(names) > 1:
        raise InputError(f"{base} has no curve or set '{tag}'. Its curves are: {listed(names)}.")
    if not name:
        raise InputError(f"there is no standard set '{tag}'. {suggest(tag, SETS)}")
    # The set that the user names overrides a guess, unless that tells the file's curves apart.
    if len({curve.images for curve in curves}) == 1 and curves[0].images.is_guessed:
        curves = [replace(curve, images=ImageSet()) for curve in curves]
    if not (fitting := [curve for curve in curves if may_be(curve.images, name)]):
        sets = ", ".join(dict.fromkeys(str(curve.images) for curve in curves))
        raise OtherImages(f"{base} was measured on {sets}, which is not {SETS[name].title}.")
    return [curve if curve.images.standard else _stated(curve, name) for curve in fitting]


def _stated(curve: Result, name: str) -> Result:
    """Return a curve as being of the standard set `name`, on the user's word."""
    return replace(curve, images=replace(curve.images, standard=name, grounds="user", claim=None))
