"""Turns runs into curves. `sweep`, `bdrate`, `report` and Aim all get theirs from `run_curves`."""

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from compressai_runner.config import grid
from compressai_runner.config.difference import distinctions, label, settings
from compressai_runner.curves.anchors import anchor_names
from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.of_runs.choice import (
    RATES,
    STARTS,
    Run,
    choose,
    runs_under,
    sentences,
)
from compressai_runner.curves.of_runs.logged import logged_results
from compressai_runner.curves.of_runs.ruin import ruin_of
from compressai_runner.curves.of_runs.seeds import over_seeds
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.store.kept_code import trained_code
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.trainer_run import TrainerRun
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError


class _Scored(NamedTuple):
    run: Run
    result: Result


def run_curves(
    paths: Sequence[Path], loader: str | None = None, nested: bool = True
) -> list[Result]:
    """Join the results of the runs at or under these folders into curves, for each set of images.

    A variant of a study is one curve, and so are other runs that differ only in lambda. Curves that
    differ only in their seed become their mean. Each curve's `notes` name the runs left out.

    Args:
        paths: Folders of runs or studies, or folders that hold some.
        loader: The only inference loader whose results to take, if any of the runs has it.
        nested: Whether to take the runs that lie deeper than directly in a folder, too.
    """
    found = [run for run in runs_under(paths) if nested or run.folder.path.parent in paths]
    if not found:
        raise InputError(f"{paths[0]} holds no runs. Name result files or run folders.")
    runs, notes = choose(found)
    scored = [_Scored(run, result) for run in runs for result in _results_of(run)]
    having = {each.run for each in scored}
    notes += sentences({run: "no results" for run in runs if run not in having})
    scored = [each for each in scored if each.result.images.loader == loader] or scored
    curves = []
    by_images = grouped(scored, lambda each: each.result.images.fingerprint or each.result.images)
    for same_images in by_images.values():
        final, left_out = _final(same_images, [run for run in runs if run in having])
        if not final:
            notes += left_out
        curves += [replace(c, notes=(*left_out, *c.notes)) for c in _named(final)]
    if not curves:
        cure = "Finish the runs with an `infer` loader, or score them with `evaluate`."
        raise InputError(" ".join([f"{listed([*map(str, paths)])} gives no curve.", *notes, cure]))
    return [replace(curve, notes=(*notes, *curve.notes)) for curve in curves]


def shared_settings(curve: Result) -> dict[str, Any]:
    """Return the config settings, other than the rate, that all of a curve's points share."""
    first, *others = (settings(point.config) for point in curve.points)
    return {k: v for k, v in first.items() if k not in RATES and all(o.get(k) == v for o in others)}


def _results_of(run: Run) -> Iterator[Result]:
    """Read each loader's latest result, and then those on the images that it had before."""
    folder, size = run.folder, _size(run.folder)
    if isinstance(folder, TrainerRun):
        yield from logged_results(folder)
    for loader, file in folder.results():
        curve = read_result(file)
        images = replace(curve.images, loader=loader)
        if file == folder.result(loader):
            spec = run.config.get("loaders", {}).get(loader) or {}
            # The sample photos lie in some folder of scikit-image's, which is no title for them.
            is_sample = str(spec.get("path")).startswith("sample:")
            path = spec["path"] if is_sample else images.path or spec.get("path")
            images = replace(images, path=path, split=spec.get("split"))
        known: dict[str, Any] = {"complexity": size}
        if not curve.points[0].code and (code := trained_code(folder)):  # from an earlier release
            known["code"] = code
        sized = (replace(p, settings={**known, **p.settings}) for p in curve.points)
        points = tuple(point.of_run(folder.path.absolute(), run.config) for point in sized)
        origin = str(folder.path)
        yield replace(curve, origin=origin, points=points, images=images, runs=(folder.path,))


def _size(folder: RunFolder) -> dict[str, float]:
    try:
        logged = json.loads((folder.path / "hparams.json").read_bytes())
        return {"parameters": float(logged["stats"]["num_params"])}
    except (OSError, ValueError, KeyError, TypeError):  # only one of the loggers writes it
        return {}


def _final(scored: list[_Scored], runs: list[Run]) -> tuple[list[_Scored], list[str]]:
    """Take each run's result of its last or best weights on one set, and name those without one."""
    title, families = scored[0].result.images.title, {each.run.family for each in scored}
    reasons = {run: f"not scored on {title}" for run in runs if run.family in families}
    final: dict[Run, _Scored] = {}
    for each in scored:
        record, step = each.run.folder.record, each.result.points[0].settings.get("step")
        is_best = step is not None and step == (record.get("best") or {}).get("step")
        if not is_best and step not in (None, record.get("step", step)):
            reasons[each.run] = f"scored on {title} at step {step}, but trained to {record['step']}"
        elif not is_best and (found := ruin_of(each.run.folder)):
            last, best = each.run.folder.last.name, each.run.folder.best.name
            reasons[each.run] = f"{last} is far worse than {best}, since {found}"
        else:
            final.setdefault(each.run, each)
    return [*final.values()], sentences({r: why for r, why in reasons.items() if r not in final})


def _named(scored: list[_Scored]) -> Iterator[Result]:
    """Join the results on one set of images, and give each curve a name of its own."""
    studies = grouped(scored, lambda s: s.run.variant is not None and s.run.family[0])
    for study, own in studies.items():
        curves = _variants(own, len(studies) > 1) if study else _plain(own)
        counts = Counter(curve.name for curve in curves)
        for curve in curves:
            if counts[curve.name] > 1 and (code := curve.points[0].code):
                curve = replace(curve, name=f"{curve.name}, code={code}")
            yield curve


def _variants(members: list[_Scored], with_study: bool) -> list[Result]:
    """Join a study's members by their place in its grid, whatever a warm start has changed."""
    curves, study = [], members[0].run.study
    assert study is not None
    places = study.places()
    groups = grouped(members, lambda s: (s.run.family, s.run.config.get("seed"), _how(s)))
    for (_, seed, _), group in groups.items():
        variant = group[0].run.variant or {}
        parts = [study.folder.name] if with_study or not variant else []
        if variant:
            parts.append(grid.describe(variant))
        if given := group[0].run.name:
            parts = [given]
        if "seed" in study.sweep:  # last, where the mean over the seeds drops it
            parts.append(f"seed={seed}")
        is_baseline = bool(variant) and grid.label(variant) == grid.label(study.baseline)
        points = [
            replace(point, settings={**point.settings, "place": places[run.label]})
            for run, result in group
            for point in result.points
        ]
        name = ", ".join(parts)
        curves.append(replace(_join(group), name=name, points=(*points,), is_baseline=is_baseline))
    curves = over_seeds(curves)
    # A seed that lacks a point is a curve of its own, and no baseline beside a fuller one.
    fullest = max((len(curve.points) for curve in curves if curve.is_baseline), default=0)
    if study.baseline and not fullest and len(curves) > 1:
        name = study.names.get(grid.label(study.baseline), grid.describe(study.baseline))
        note = f"The study's baseline, {name}, has no curve here."
        return [replace(curve, notes=(note,)) for curve in curves]
    return [replace(c, is_baseline=c.is_baseline and len(c.points) == fullest) for c in curves]


def _plain(scored: list[_Scored]) -> list[Result]:
    """Join runs by their settings, and name each curve by their labels or what sets it apart."""
    # Fine-tuned points have their own starts. That splits a curve only if a lambda repeats.
    curves = over_seeds([*map(_join, _split(scored, [(*RATES, *STARTS), RATES]))])
    named, names = [], {each.run.folder.path: each.run.name for each in scored}
    for curve, keys in zip(curves, distinctions([*map(shared_settings, curves)]), strict=True):
        own = label({k: v for k, v in keys.items() if not (k == "seed" and curve.seeds)})
        given = " + ".join(dict.fromkeys(filter(None, map(names.get, curve.runs))))
        if given and own and curve.kind == "logged":  # an experiment may hold several variants
            given = own.removeprefix("runner.experiment=")
        named.append(replace(curve, name=given or own or _own_name(curve)))
    return named


def _own_name(curve: Result) -> str:
    """Name a curve after its model or, if that is a published curve's, its runs."""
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


def _how(each: _Scored) -> Hashable:
    """Return what the points of one curve must share beside their settings and images."""
    return each.result.rate, repr(each.result.conditions), each.result.points[0].code


def _split(scored: list[_Scored], ignoring: list[tuple[str, ...]]) -> list[list[_Scored]]:
    """Group the runs that differ only in the first keys. If a rate repeats, try the next keys."""
    if not ignoring:
        return [[each] for each in scored]
    groups, keys = [], ignoring[0]
    for group in grouped(scored, lambda s: (s.run.settings_without(*keys), _how(s))).values():
        is_distinct = len({each.run.rate for each in group}) == len(group)
        groups += [group] if is_distinct else _split(group, ignoring[1:])
    return groups


def _join(group: list[_Scored]) -> Result:
    results = [each.result for each in group]
    return replace(
        results[0],
        origin=", ".join(curve.origin for curve in results),
        points=tuple(point for curve in results for point in curve.points),
        runs=tuple(curve.runs[0] for curve in results),
    )
