"""Curves from run folders: runs that differ only in lambda are the points of one curve."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.config.difference import distinctions, label, settings
from compressai_runner.curves.anchors import anchor_names
from compressai_runner.curves.result import Result
from compressai_runner.curves.result_file import read_result
from compressai_runner.curves.seeds import over_seeds
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config
from compressai_runner.support.console import listed

# The keys that move a run along its curve.
_RATES = ("task.lmbda", "task.target_bpp")
_STARTS = ("init_from", "init", "load_from")


def run_curves(folder: RunFolder) -> list[Result]:
    """Read a run's results, as one curve for each inference loader that has one."""
    folder.read_record()  # refuses a newer release's layout
    config, size = stored_config(folder), _size(folder)
    curves = []
    for file in sorted(folder.result("*").parent.glob("[!.]*.json")):
        curve = read_result(file)
        loader = config.get("loaders", {}).get(file.stem) or {}
        # The sample photos lie in some folder of scikit-image's, which is no title for them.
        is_sample = str(loader.get("path")).startswith("sample:")
        path = loader["path"] if is_sample else curve.images.path or loader.get("path")
        images = replace(curve.images, path=path, split=loader.get("split"), loader=file.stem)
        sized = (replace(p, settings={"complexity": size, **p.settings}) for p in curve.points)
        points = tuple(point.of_run(folder.path, config) for point in sized)
        runs = (folder.path,)
        curves.append(replace(curve, origin=str(runs[0]), points=points, images=images, runs=runs))
    return curves


def joined(curves: Sequence[Result]) -> list[Result]:
    """Join the curves of runs that differ only in lambda or seed, and name each of them."""
    found = []
    for same_images in _grouped(curves, lambda curve: curve.images.fingerprint):
        once = [each[0] for each in _grouped(same_images, lambda curve: curve.runs[0].resolve())]
        studies = _grouped(once, _study_of)
        for runs in studies:
            # Fine-tuned points have their own starts. That splits a curve only if a lambda repeats.
            groups = over_seeds([*map(_join, _split(runs, [(*_RATES, *_STARTS), _RATES]))])
            study = _study_of(runs[0])
            front = study.name if study and len(studies) > 1 else ""
            apart = distinctions([shared_settings(curve) for curve in groups])
            for curve, keys in zip(groups, apart, strict=True):
                own = label({k: v for k, v in keys.items() if not (k == "seed" and curve.seeds)})
                name = ", ".join(filter(None, (front, own))) if own else _own_name(curve)
                found.append(replace(curve, name=name, is_joined=True))
    return found


def _study_of(curve: Result) -> Path | None:
    folder = curve.runs[0].resolve().parent
    return folder if (folder / "study.json").exists() else None


def _own_name(curve: Result) -> str:
    """Name a curve after its study, its model or, if that is a published curve's, its runs."""
    if study := _study_of(curve):
        return study.name
    if len(curve.runs) == 1:
        return curve.name
    model = str(shared_settings(curve).get("model.type", ""))
    if model and not model.lower().startswith(tuple(anchor_names())):
        return model
    paths = [run.resolve() for run in curve.runs]
    words = [re.split(r"(?=[-_.=,])|(?<=\D)(?=\d)", path.name) for path in paths]
    alike = itertools.takewhile(lambda each: len({*each}) == 1, zip(*words, strict=False))
    if len(shared := "".join(each[0] for each in alike).rstrip("-_.=,")) > 2:
        return shared
    parent = Path(os.path.commonpath(paths)).name
    return parent if parent not in ("", "runs") else listed([path.name for path in paths], 3)


def shared_settings(curve: Result) -> dict[str, Any]:
    """Return the config settings, other than the rate, that all of a curve's points share."""
    first, *others = (settings(point.config) for point in curve.points)
    return {
        k: v for k, v in first.items() if k not in _RATES and all(o.get(k) == v for o in others)
    }


def _size(folder: RunFolder) -> dict[str, float]:
    try:
        logged = json.loads((folder.path / "hparams.json").read_bytes())
        return {"parameters": float(logged["stats"]["num_params"])}
    except (OSError, ValueError, KeyError, TypeError):  # only one of the loggers writes it
        return {}


def _split(curves: list[Result], ignoring: list[tuple[str, ...]]) -> list[list[Result]]:
    if not ignoring:
        return [[curve] for curve in curves]

    def of(curve: Result) -> dict[str, Any]:
        return settings(curve.points[0].config)

    def family(curve: Result) -> Hashable:
        ignored = tuple(f"{key}." for key in ignoring[0])
        kept = (pair for pair in of(curve).items() if not f"{pair[0]}.".startswith(ignored))
        return curve.rate, repr(sorted(kept))

    groups = []
    for group in _grouped(curves, family):
        distinct = len({repr([*map(of(curve).get, _RATES)]) for curve in group}) == len(group)
        groups += [group] if distinct else _split(group, ignoring[1:])
    return groups


def _join(group: list[Result]) -> Result:
    if len(group) == 1:
        return group[0]
    return replace(
        group[0],
        origin=", ".join(curve.origin for curve in group),
        points=tuple(point for curve in group for point in curve.points),
        runs=tuple(curve.runs[0] for curve in group),
    )


def _grouped(curves: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    groups = defaultdict(list)
    for curve in curves:
        groups[key(curve)].append(curve)
    return list(groups.values())
