"""Joins curves that differ only in their seed into one, which is the mean of them."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.interpolate import PchipInterpolator

from compressai_runner.config.difference import settings
from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.result.measures import numbers_in
from compressai_runner.curves.result.result import ROW_FACTS, RatePoint, Result, Row

# A seed as it stands in a curve's name, or in the path of the run that a point started from.
_SEED = re.compile(r"[ ,_(-]*(?<![a-z.])seed[ =_-]?\d+\)?", re.IGNORECASE)


def over_seeds(curves: Sequence[Result]) -> list[Result]:
    """Replace the curves that have the same points under other seeds with their mean.

    A seed that lacks one of the others' points stays a curve of its own.
    """
    groups: dict[Hashable, list[Result]] = defaultdict(list)
    for number, curve in enumerate(each for whole in curves for each in _by_seed(whole)):
        family = _family(curve)
        is_new = family and _seed(curve) not in map(_seed, groups.get(family, ()))
        groups[family if is_new else number].append(curve)
    found = [_mean(group) if len(group) > 1 else group[0] for group in groups.values()]
    counts = Counter((curve.origin, curve.name, curve.images) for curve in found)
    return [_with_seeds(c) if counts[c.origin, c.name, c.images] > 1 else c for c in found]


def band(curve: Result, metric: str, key: str) -> list[tuple[float, float, float]]:
    """Return each point's rate, with the lowest and the highest quality of the seeds near it.

    A seed's point also lies at another rate, so it counts by its height above the mean curve.
    """
    pairs = curve.pairs(metric, key)
    if not curve.seeds or not 1 < len(dict(pairs)) == len(curve.points):
        return []
    rates, qualities = np.array(pairs).T
    mean, found = PchipInterpolator(np.log(rates), qualities), []
    for point, *twins in zip(curve.points, *(seed.points for seed in curve.seeds), strict=True):
        gaps = [0.0, *(twin.means[metric] - mean(np.log(twin.means[key])) for twin in twins)]
        quality = point.means[metric]
        found.append((point.means[key], float(quality + min(gaps)), float(quality + max(gaps))))
    return sorted(found)


def _without_seed(text: str) -> str:
    return _SEED.sub("", text).strip(" ,_-") if _SEED.search(text) else text


def _with_seeds(curve: Result) -> Result:
    """Name a table's curve by its seeds too, to tell it from those that have other points."""
    seeds = "+".join(each.seed or "" for each in curve.by_seed)
    return replace(curve, name=f"{curve.name}, seed={seeds}") if seeds.strip("+") else curve


def _seed(curve: Result) -> str:
    return curve.seed or str(curve.points[0].config.get("seed", 0))


def _identity(point: RatePoint) -> str:
    """Return what a point shares with the same point under another seed."""
    own = {k: _without_seed(str(v)) for k, v in settings(point.config).items() if k != "seed"}
    facts = [point.settings.get(key) for key in ("level", "setting", "code", "search")]
    # A study's member has its place in the grid, whatever has been changed or moved since.
    return repr((point.settings.get("place") or sorted(own.items()), facts))


def _by_seed(curve: Result) -> list[Result]:
    """Split a result that has one point under several seeds, as `evaluate` of a study gives."""
    if curve.seeds or not all(point.config for point in curve.points):
        return [curve]
    if len({*map(_identity, curve.points)}) == len(curve.points):
        return [curve]
    seeds = grouped(curve.points, lambda point: str(point.config.get("seed", 0)))
    if len(seeds) == 1:
        return [curve]
    return [replace(curve, name=f"{curve.name}, seed={s}", points=(*p,)) for s, p in seeds.items()]


def _family(curve: Result) -> Hashable:
    """Return what all seeds of a curve share, or None if it can have no other seeds."""
    if curve.seed:
        return curve.origin, curve.name, curve.images, *sorted(map(_identity, curve.points))
    if curve.seeds or not curve.is_trained:
        return None
    points = frozenset(map(_identity, curve.points))
    # Files under different names may be of different code, which no config shows.
    name = None if curve.runs else _without_seed(curve.name)
    shared = name, points, curve.rate, repr(curve.conditions)
    return shared if len(points) == len(curve.points) else None


def _mean(group: list[Result]) -> Result:
    """Average curves point by point. Each of the `seeds` has its points in the mean's order."""
    # The points of a table without settings are all alike, and so stay in the order of their rates.
    seeds = tuple(replace(c, points=(*sorted(c.by_rate, key=_identity),)) for c in group)
    return replace(
        seeds[0],
        name=_without_seed(seeds[0].name) or seeds[0].name,
        origin=", ".join(dict.fromkeys(curve.origin for curve in seeds)),
        points=tuple(map(_mean_point, zip(*(curve.points for curve in seeds), strict=True))),
        runs=tuple(run for curve in seeds for run in curve.runs),
        seed=None,
        seeds=seeds,
    )


def _mean_point(points: Sequence[RatePoint]) -> RatePoint:
    rows: dict[str, list[Row]] = defaultdict(list)
    for point in points:
        for image, row in zip(point.by_image, point.rows, strict=True):
            rows[image].append(row)
    config = {key: value for key, value in points[0].config.items() if key != "seed"}
    return RatePoint(
        _averaged([point.scores for point in points]),
        [_mean_row(twins) for twins in rows.values()],
        {**points[0].settings, "config": config},
    )


def _mean_row(rows: Sequence[Row]) -> Row:
    frames = zip(*(row.get("frames", ()) for row in rows), strict=False)
    own = {key: rows[0].get(key) for key in ROW_FACTS}
    return _averaged(rows) | own | {"frames": [*map(_averaged, frames)]}


def _averaged(values: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean of each number that all the mappings have."""
    numbers = [*map(numbers_in, values)]
    shared = (key for key in numbers[0] if all(key in each for each in numbers))
    return {key: statistics.fmean(each[key] for each in numbers) for key in shared}
