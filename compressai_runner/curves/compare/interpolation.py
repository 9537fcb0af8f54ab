"""The arithmetic of Bjøntegaard deltas, on pairs of rate and quality."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.interpolate import Akima1DInterpolator, PchipInterpolator, PPoly

from compressai_runner.curves.result.measures import Measure, NoBdRate
from compressai_runner.curves.result.result import Result
from compressai_runner.support.errors import InputError, suggest

# The points that each method needs on each curve.
METHODS = {"pchip": 2, "akima": 2, "cubic": 4}
# A fit may fall back by this share of its points' range. Akima's does a little beside any bend.
_MAX_FALL = {"akima": 0.1, "cubic": 0.01}

Pairs = Sequence[tuple[float, float]]
Range = tuple[float, float]


@dataclass(frozen=True)
class Side:
    """One curve of a comparison, with its rate's key and the points to compare, by rising rate."""

    curve: Result
    key: str
    pairs: Pairs


@dataclass(frozen=True)
class Rules:
    """How curves are compared: the method, which points count, and if protocols may differ."""

    method: str = "pchip"
    rising_part: bool = False
    across_protocols: bool = False

    @classmethod
    def checked(cls, method: str, rising_part: bool, across_protocols: bool = False) -> "Rules":
        """Take the method's name in any case, or raise InputError if it is unknown."""
        if method.lower() not in METHODS:
            raise InputError(f"there is no method '{method}'. {suggest(method, METHODS)}")
        return cls(method.lower(), rising_part, across_protocols)


def usable(sides: Sequence[Side], measure: Measure, rules: Rules) -> Sequence[Side]:
    """Return the sides with the points that count, or raise NoBdRate if one is not monotonic."""
    # If the metric's direction is unknown, the first slope gives it. LPIPS falls with the rate.
    slopes = (1 if s.pairs[-1][1] > s.pairs[0][1] else -1 for s in sides if len(s.pairs) > 1)
    sign = measure.sign or next(slopes, 1)
    if rules.rising_part:
        return [replace(side, pairs=_rising(side.pairs, sign)) for side in sides]
    for side in sides:
        for (r0, q0), (r1, q1) in itertools.pairwise(side.pairs):
            if not 0 < r0 < r1 or sign * (q1 - q0) <= 0:
                raise NoBdRate(
                    f"{side.curve.name} is not monotonic: {measure.title} is {q0:.5g} at a rate of "
                    f"{r0:.5g}, and {q1:.5g} at {r1:.5g}."
                )
    return sides


def _rising(pairs: Pairs, sign: int) -> Pairs:
    """Return the points that are better than all those with no more bits."""
    kept: list[tuple[float, float]] = []
    for rate, quality in sorted(pairs, key=lambda pair: (pair[0], -sign * pair[1])):
        if rate > 0 and (not kept or sign * (quality - kept[-1][1]) > 0):
            kept.append((rate, quality))
    return kept


def rate_change(sides: Sequence[Side], measure: Measure, method: str) -> tuple[float, Range]:
    """Return the second side's BD-rate in percent, and the range of quality that it is over."""
    for side in sides:
        if len(side.pairs) < METHODS[method]:
            needs = f"{method} needs {METHODS[method]}"
            raise NoBdRate(f"{side.curve.name} has too few points: {len(side.pairs)}, and {needs}.")
    a, b = (by_quality(side.pairs) for side in sides)
    if (found := mean_gap(a, b, method)) is None:
        raise _no_overlap(sides, measure)
    for side, pairs in zip(sides, (a, b), strict=True):
        if _turns_back(pairs, found[1], method):
            raise NoBdRate(
                f"the {method} fit of {side.curve.name} turns back between its points, so it does "
                f"not describe the curve. Use --method pchip, which gives "
                f"{rate_change(sides, measure, 'pchip')[0]:+.4f}%."
            )
    return percent(found[0]), found[1]


def quality_change(sides: Sequence[Side], method: str) -> float | None:
    """Return the second side's mean gain in quality at equal rate, if there is such a figure."""
    a, b = ([(np.log10(rate), quality) for rate, quality in side.pairs] for side in sides)
    found = mean_gap(a, b, method)
    return None if not found or any(_turns_back(s, found[1], method) for s in (a, b)) else found[0]


def rate_gap(sides: Sequence[Side], measure: Measure) -> tuple[float, float]:
    """Return the second side's extra rate in percent at a single point's quality, and that."""
    a, b = (side.pairs for side in sides)
    ((rate, quality),), curve = (b, a) if len(b) == 1 else (a, b)
    if (other := rate_for(curve, quality)) is None:
        raise _no_overlap(sides, measure)
    return 100 * ((rate / other if len(b) == 1 else other / rate) - 1), quality


def rate_for(pairs: Pairs, quality: float) -> float | None:
    """Return a curve's rate at a quality, by PCHIP on the log of the rate. None beyond it."""
    rates = {q: rate for rate, q in sorted(pairs, key=lambda pair: (pair[1], -pair[0]))}
    if len(rates) < 2 or not min(rates) <= quality <= max(rates):
        return None
    return float(np.exp(PchipInterpolator(list(rates), np.log(list(rates.values())))(quality)))


def _no_overlap(sides: Sequence[Side], measure: Measure) -> NoBdRate:
    spans = []
    for side in sides:
        low, high = side.pairs[0][1], side.pairs[-1][1]
        span = f"runs from {low:.4g} to {high:.4g}" if len(side.pairs) > 1 else f"is at {low:.4g}"
        spans.append(f"{side.curve.name} {span} {measure.unit}".rstrip())
    return NoBdRate(f"the curves do not overlap in {measure.title}: {', and '.join(spans)}.")


def by_quality(pairs: Any) -> Pairs:
    """Return (quality, log rate) for each point, by rising quality."""
    return sorted((quality, np.log10(rate)) for rate, quality in pairs)


def percent(gap: float) -> float:
    """Turn a gap in the logarithm of the rate into a change in percent."""
    return float(100 * (10 ** min(gap, 100) - 1))


def mean_gap(a: Pairs, b: Pairs, method: str) -> tuple[float, Range] | None:
    """Return the mean of b's y less a's over their shared range of x, and that range."""
    low, high = max(a[0][0], b[0][0]), min(a[-1][0], b[-1][0])
    if low >= high:
        return None
    gap = _fit(b, method).integrate(low, high) - _fit(a, method).integrate(low, high)
    return float(gap / (high - low)), (low, high)


def _fit(pairs: Pairs, method: str) -> PPoly:
    x, y = np.array(pairs).T
    if method == "cubic":  # the original: one least-squares polynomial
        return PPoly(np.polyfit(x - x[0], y, 3)[:, None], x[[0, -1]])
    # Through two points either is a line, and older SciPy's Akima needs three.
    return (Akima1DInterpolator if method == "akima" and len(x) > 2 else PchipInterpolator)(x, y)


def _turns_back(pairs: Pairs, over: Range, method: str) -> bool:
    """Return whether a monotonic curve's fit is not, between the points that enclose a range."""
    if method not in _MAX_FALL:
        return False
    x, y = np.array(pairs).T
    values = _fit(pairs, method)(np.linspace(x[x <= over[0]].max(), x[x >= over[1]].min(), 1000))
    values *= np.sign(y[-1] - y[0])
    fall = (np.maximum.accumulate(values) - values).max()
    return bool(fall > _MAX_FALL[method] * abs(y[-1] - y[0]))
