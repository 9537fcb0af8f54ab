"""The arithmetic of Bjøntegaard deltas, on plain pairs of rate and quality."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import Akima1DInterpolator, PchipInterpolator, PPoly

from compressai_runner.curves.result.measures import Measure, NoBdRate
from compressai_runner.support.errors import InputError, suggest

# The points that each method needs on each curve.
METHODS = {"pchip": 2, "akima": 2, "cubic": 4}
# A fit may fall back by this share of its points' range. Akima's does a little beside any bend.
_MAX_FALL = {"akima": 0.1, "cubic": 0.01}

Pairs = Sequence[tuple[float, float]]
Range = tuple[float, float]


class TurnsBack(NoBdRate):
    """A curve's quality does not improve with each rise in its rate."""


@dataclass(frozen=True)
class Rules:
    """How curves are compared: the method, and whether only their rising parts count."""

    method: str = "pchip"
    rising_part: bool = False

    @classmethod
    def checked(cls, method: str, rising_part: bool) -> "Rules":
        """Take the method's name in any case, or raise InputError if it is unknown."""
        if method.lower() not in METHODS:
            raise InputError(f"there is no method '{method}'. {suggest(method, METHODS)}")
        return cls(method.lower(), rising_part)


def usable(sides: Sequence[Pairs], names: Sequence[str], measure: Measure, rules: Rules) -> Any:
    """Return the points of each curve that count, or raise TurnsBack. They come by rising rate."""
    # If the metric's direction is unknown, the first slope gives it. LPIPS falls with the rate.
    slopes = (1 if side[-1][1] > side[0][1] else -1 for side in sides if len(side) > 1)
    sign = measure.sign or next(slopes, 1)
    found = [_rising(side, sign) if rules.rising_part else side for side in sides]
    for name, pairs in zip(names, found, strict=True):
        for (r0, q0), (r1, q1) in itertools.pairwise(pairs):
            if not 0 < r0 < r1 or sign * (q1 - q0) <= 0:
                raise TurnsBack(
                    f"{name} is not monotonic: {measure.title} is {q0:.5g} at a rate of {r0:.5g}, "
                    f"and {q1:.5g} at {r1:.5g}."
                )
    return found


def _rising(pairs: Pairs, sign: int) -> Pairs:
    """Return the points that are better than all those with no more bits."""
    kept: list[tuple[float, float]] = []
    for rate, quality in sorted(pairs, key=lambda pair: (pair[0], -sign * pair[1])):
        if rate > 0 and (not kept or sign * (quality - kept[-1][1]) > 0):
            kept.append((rate, quality))
    return kept


def rate_change(
    a: Pairs, b: Pairs, names: Sequence[str], measure: Measure, method: str
) -> tuple[float, Range]:
    """Return the BD-rate of b against a in percent, and the range of quality that it is over."""
    for name, pairs in zip(names, (a, b), strict=True):
        if len(pairs) < METHODS[method]:
            needs = f"{method} needs {METHODS[method]}"
            raise NoBdRate(f"{name} has too few points: {len(pairs)}, and {needs}.")
    sides = [by_quality(side) for side in (a, b)]
    if (found := mean_gap(sides[0], sides[1], method)) is None:
        raise no_overlap(a, b, names, measure)
    for name, side in zip(names, sides, strict=True):
        if _turns_back(side, found[1], method):
            raise NoBdRate(
                f"the {method} fit of {name} turns back between its points, so it does not "
                f"describe the curve. Use --method pchip, which gives "
                f"{rate_change(a, b, names, measure, 'pchip')[0]:+.4f}%."
            )
    return percent(found[0]), found[1]


def quality_change(a: Pairs, b: Pairs, method: str) -> float | None:
    """Return b's mean quality less a's at equal rate, or None if they have no such figure."""
    sides = [[(np.log10(rate), quality) for rate, quality in side] for side in (a, b)]
    found = mean_gap(sides[0], sides[1], method)
    return None if not found or any(_turns_back(s, found[1], method) for s in sides) else found[0]


def rate_for(pairs: Pairs, quality: float) -> float | None:
    """Return a curve's rate at a quality, by PCHIP on the log of the rate. None beyond it."""
    rates = {q: rate for rate, q in sorted(pairs, key=lambda pair: (pair[1], -pair[0]))}
    if len(rates) < 2 or not min(rates) <= quality <= max(rates):
        return None
    return float(np.exp(PchipInterpolator(list(rates), np.log(list(rates.values())))(quality)))


def no_overlap(a: Pairs, b: Pairs, names: Sequence[str], measure: Measure) -> NoBdRate:
    """Return the error for curves that share no range of quality."""
    first, second = (
        f"runs from {p[0][1]:.4g} to {p[-1][1]:.4g}" if len(p) > 1 else f"is at {p[0][1]:.4g}"
        for p in (a, b)
    )
    unit = f" {measure.unit}".rstrip()
    return NoBdRate(
        f"the curves do not overlap in {measure.title}: {names[0]} {first}{unit}, and {names[1]} "
        f"{second}{unit}."
    )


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
