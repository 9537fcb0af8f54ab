"""The interval of a BD-rate over training seeds and over the choice of images.

A BD-rate is a smooth function of two curves' mean rates and qualities. Its gradient says how far
each seed and each image pulls it (the delta method), and the spread of those pulls gives its
variance. Resampling would not do: two seeds have three resamples. `tools/interval_coverage.py`
measures how often the interval holds the true figure.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from compressai_runner.curves.compare.interpolation import (
    Range,
    Side,
    by_quality,
    mean_gap,
    percent,
)
from compressai_runner.curves.result.exact import is_in_mean

#: Fewer images say too little of their spread for an interval over them.
MIN_IMAGES = 4
_MAX_POINTS = 200


def interval(sides: Sequence[Side], metric: str, method: str) -> tuple[Range, str] | None:
    """Return the 95% interval of the second curve's BD-rate, and what it is over.

    It is None if there is neither a second seed nor enough images in common, and for curves so
    dense that their gradient would take long.
    """
    has_rows = all(side.curve.points[0].rows for side in sides)
    is_dense = max(len(side.pairs) for side in sides) > _MAX_POINTS
    if is_dense or not (has_rows or any(side.curve.seeds for side in sides)):
        return None
    figures = [np.array(side.pairs) for side in sides]
    pulls = [_Pulls(side, metric, _gradient(figures, n, method)) for n, side in enumerate(sides)]
    margins = {"seeds": _over_seeds(pulls), "images": _over_images(pulls)}
    known = {name: margin for name, margin in margins.items() if margin is not None}
    if not known:
        return None
    # Each part keeps its own t (Banerjee 1961), so that many images do not hide few seeds.
    gap, margin = _gap(figures, method), math.hypot(*known.values())
    over = " and ".join(known).replace("image", sides[1].curve.images.noun)
    return (percent(gap - margin), percent(gap + margin)), over


class _Pulls:
    """How far each of a curve's seeds and images moves the gap in log rate, to first order."""

    def __init__(self, side: Side, metric: str, gradient: np.ndarray) -> None:
        self.curve, self._key, self._metric, self._gradient = side.curve, side.key, metric, gradient
        points = self.curve.points
        places = {(p.means[side.key], p.means.get(metric)): n for n, p in enumerate(points)}
        self._places = [places[pair] for pair in side.pairs]

    def of_seeds(self) -> np.ndarray:
        seeds = self.curve.seeds
        return np.array([self._of([seed.points[n].means for n in self._places]) for seed in seeds])

    def of_images(self) -> dict[str, float]:
        if self._metric == "max-error":  # which is no mean over them
            return {}
        rows = [self.curve.points[n].by_image for n in self._places]
        return {
            image: self._of([row[image] for row in rows], is_image=True)
            for image in rows[0]
            if all(is_in_mean(row.get(image, {}), self._key, self._metric) for row in rows)
        }

    def _of(self, values: Sequence[Mapping[str, Any]], is_image: bool = False) -> float:
        key, metric = self._key, self._metric
        figures = np.array([(each[key], each[metric]) for each in values])
        if is_image and metric.startswith("ms-ssim-db"):  # the curve's is the dB of the raw mean
            means = np.array([self.curve.points[n].means[metric] for n in self._places])
            figures[:, 1] = -10 / math.log(10) * 10 ** ((means - figures[:, 1]) / 10)
        return float((self._gradient * figures).sum())


def _over_seeds(pulls: Sequence[_Pulls]) -> float | None:
    """Return the margin by Welch's test. Seeds are not paired, since variants draw differently."""
    spreads = [(p.of_seeds().var(ddof=1), len(p.curve.seeds)) for p in pulls if p.curve.seeds]
    if not spreads:
        return None
    parts = [(variance / count, count - 1) for variance, count in spreads]
    if len(parts) == 1 and all(p.curve.is_trained for p in pulls):
        # A curve of one seed is taken to vary as much as one seed of the other does.
        parts = [(parts[0][0] + spreads[0][0], parts[0][1])]
    variance = sum(part for part, _ in parts)
    if not variance > 0:
        return 0.0
    return _margin(variance, 1 / sum((part / variance) ** 2 / freedom for part, freedom in parts))


def _over_images(pulls: Sequence[_Pulls]) -> float | None:
    """Return the margin by the paired t-test, since both curves are of the same images."""
    a, b = (each.of_images() for each in pulls)
    return margin_of_mean([a[image] + b[image] for image in a if image in b])


def margin_of_mean(values: Sequence[float]) -> float | None:
    """Return the 95% margin of a mean over images, by Student's t, or None if they are too few."""
    if len(values) < MIN_IMAGES:
        return None
    return _margin(float(np.var(values, ddof=1)) / len(values), len(values) - 1)


def _margin(variance: float, freedom: float) -> float:
    return float(stdtrit(freedom, 0.975) * math.sqrt(variance))


def _gap(figures: Sequence[np.ndarray], method: str) -> float:
    found = mean_gap(by_quality(figures[0]), by_quality(figures[1]), method)
    return found[0] if found else math.nan


def _gradient(figures: Sequence[np.ndarray], number: int, method: str) -> np.ndarray:
    """Return the gap's derivative by each rate and quality of one of the two curves."""
    own = figures[number]
    # Too small to change the points' order, or to undo the curves' overlap.
    heights = np.unique(np.concatenate([each[:, 1] for each in figures]))
    steps = 1e-6 * own[:, 0].min(), max(1e-3 * np.diff(heights).min(), 1e-9 * np.ptp(heights))
    gradient = np.zeros_like(own)
    for place in np.ndindex(own.shape):
        for sign in (1, -1):
            moved = [each.copy() for each in figures]
            moved[number][place] += sign * steps[place[1]]
            gradient[place] += sign * _gap(moved, method) / (2 * steps[place[1]])
    return gradient
