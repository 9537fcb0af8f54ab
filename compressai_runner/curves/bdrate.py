"""Bjøntegaard deltas: the mean gap between two curves, over the range that both cover."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.interpolate import Akima1DInterpolator, PchipInterpolator

from compressai_runner.curves.image_sets import check_same
from compressai_runner.curves.measures import Measure, axis_of
from compressai_runner.curves.named import anchors_for, read_curves
from compressai_runner.curves.result import RATES, Result, measure_in, shared_rate_key
from compressai_runner.curves.video_settings import check_settings
from compressai_runner.support.errors import InputError, suggest

# The points that each method needs on each curve.
METHODS = {"pchip": 2, "akima": 2, "cubic": 4}
RESAMPLES = 10_000
_USUAL_POINTS = 4

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class BdRate:
    """Holds the result of `bd_rate`: how a test curve compares with an anchor.

    Attributes:
        rate: The BD-rate in percent. Below 0, the test curve needs fewer bits for the same quality.
        quality: The test curve's mean quality less the anchor's at equal rate, such as the BD-PSNR.
            It is None if the curves share no range of rates.
        metric: The measure of quality that was compared, such as `psnr-rgb` or `ms-ssim-db-rgb`.
        method: How the curves were interpolated: `pchip`, `akima` or `cubic`.
        interval: The lowest and the highest quality that both curves cover.
        points: The number of rate points of the anchor and of the test curve.
        names: The names of the anchor and of the test curve.
        counted: What the anchor's rate and the test curve's rate count, such as `whole files`.
        images: A description of the images or clips, such as `Kodak`.
        per_image: Each image's own BD-rate in percent, by name. It is empty unless both curves have
            a row for each image, and it leaves out images that have no BD-rate.
        per_image_mean: The mean of `per_image`, or None if that is empty.
        confidence: The 95% bootstrap interval of that mean, over the choice of images. It is None
            with fewer than two images.
        notes: Sentences on what could not be checked, and on what weakens the figure.
        unit: The unit of `quality` and `interval`, such as `dB`. It is empty if there is none.
    """

    rate: float
    quality: float | None
    metric: str
    method: str
    interval: tuple[float, float]
    points: tuple[int, int]
    names: tuple[str, str]
    counted: tuple[str, str]
    images: str
    per_image: dict[str, float]
    per_image_mean: float | None
    confidence: tuple[float, float] | None
    notes: tuple[str, ...]
    unit: str = ""


class NoBdRate(InputError):
    """Two curves have no BD-rate, as when they have too few points or do not overlap."""


def bd_rate(
    anchor: str | Path, test: str | Path, metric: str = "psnr-rgb", method: str = "pchip"
) -> BdRate:
    """Compute the BD-rate of a test curve against an anchor: its mean extra rate at equal quality.

    Args:
        anchor: The curve to compare against: a result file, a run's folder, a folder of runs, or a
            published curve such as `vtm`. It may end in `@SET` or `@LOADER` to choose the images.
        test: The curve to judge, in any of the same forms.
        metric: The measure of quality, which both curves must have. MS-SSIM is compared in dB.
        method: How to interpolate the curves: `pchip`, `akima`, or `cubic`, the original
            least-squares fit. `cubic` needs four points on each curve, and the others two.

    Returns:
        The BD-rate, with the gain in quality, the figures for each image, and notes.

    Raises:
        InputError: If a curve cannot be read, the method is unknown, or the names give more than
            one comparison. Also if the curves are of different images or colour conversions, lack
            the metric, have too few points, are not monotonic or do not overlap.
    """
    tests = read_curves([test])
    fitting = zip(anchors_for(anchor, tests), tests, strict=True)
    pairs = [(a, b) for found, b in fitting if isinstance(found, list) for a in found]
    if len(pairs) > 1:
        listed = "; ".join(f"{b.name} against {a.name} on {b.images}" for a, b in pairs[:4])
        raise InputError(
            f"that gives {len(pairs)} comparisons ({listed}). Choose the images with NAME@SET or "
            "RUNS@LOADER, or use `report` for all of them."
        )
    return compare(*pairs[0], metric, method)


def compare(anchor: Result, test: Result, metric: str, method: str = "pchip") -> BdRate:
    """Compute the BD-rate of `test` against `anchor`, for curves that are read already."""
    metric, method = axis_of(metric), checked_method(method)
    curves = (anchor, test)
    measure = measure_in(curves, metric)
    notes = check_same([(curve.name, curve.images) for curve in curves])
    notes += check_settings(anchor, test)
    if (rate_key := shared_rate_key(curves)) is None:
        raise NoBdRate(f"{anchor.name} has `{anchor.rate_key}`, but {test.name} `{test.rate_key}`.")
    # If one curve's rate leaves out headers, the other's headers are left out too.
    bare = rate_key == "bpp" and any(curve.rate in ("payload", "estimate") for curve in curves)
    keys = ["bpp-payload" if bare and _has_header(c) else rate_key for c in curves]
    for curve, other, key in zip(curves, (test, anchor), keys, strict=True):
        if key == "bpp-payload":
            notes.append(f"{other.label} counts no header, so {curve.name} counts `bpp-payload`.")
        if metric not in curve.metrics:
            raise NoBdRate(f"{curve.name} has no {metric}. It has: {', '.join(curve.metrics)}.")
    a, b = (curve.pairs(metric, key) for curve, key in zip(curves, keys, strict=True))
    rate, interval = _bd_rate(a, b, (anchor.name, test.name), measure, method)
    if min(len(a), len(b)) < _USUAL_POINTS:
        notes.append(f"With under {_USUAL_POINTS} points on a curve, the figure is rough.")
    if interval[1] - interval[0] < abs(b[-1][1] - b[0][1]) / 2:
        notes.append(f"{anchor.name} covers under half of the range of {test.name}.")
    rows = (test.points[0].by_image or anchor.points[0].by_image).values()
    if 0 < (count := sum(metric in row for row in rows)) < len(rows):
        notes.append(
            f"{measure.title} is the mean of only {count} of the {len(rows)} "
            f"{test.images.noun}s, but the rate is of all."
        )
    per_image = _per_image(curves, keys, measure, method, notes)
    values = np.array(list(per_image.values()))
    counted = [
        "payload" if k == "bpp-payload" else c.rate for c, k in zip(curves, keys, strict=True)
    ]
    by_rate = [[(np.log10(r), q) for r, q in side] for side in (a, b)]
    gain = _mean_gap(by_rate[0], by_rate[1], method)
    if gain and measure.sign * rate * gain[0] > 0:
        notes.append(
            f"{test.name} and {anchor.name} cross: the BD-rate favours one, and the gain in "
            "quality the other."
        )
    return BdRate(
        rate=rate,
        quality=gain[0] if gain else None,
        metric=metric,
        method=method,
        interval=interval,
        points=(len(a), len(b)),
        names=(anchor.label, test.label),
        counted=(RATES[counted[0]], RATES[counted[1]]),
        images=str(anchor.images if anchor.images.standard else test.images),
        per_image=per_image,
        per_image_mean=float(values.mean()) if per_image else None,
        confidence=_bootstrap(values) if len(values) > 1 else None,
        notes=tuple(notes),
        unit=measure.unit,
    )


def rate_at(curve: Result, psnr: float) -> float | None:
    """Return the curve's bpp at a mean PSNR, by PCHIP on the log of the rate. None beyond it."""
    pairs = sorted(curve.pairs("psnr-rgb", "bpp"), key=lambda pair: (pair[1], -pair[0]))
    rates = {quality: rate for rate, quality in pairs}  # the lowest at each PSNR
    if len(rates) < 2 or not min(rates) <= psnr <= max(rates):
        return None
    return float(np.exp(PchipInterpolator(list(rates), np.log(list(rates.values())))(psnr)))


def checked_method(method: str) -> str:
    """Return the method's name in lower case, or raise InputError if it is unknown."""
    if method.lower() not in METHODS:
        raise InputError(f"there is no method '{method}'. {suggest(method, METHODS)}")
    return method.lower()


def _has_header(curve: Result) -> bool:
    means = (point.means for point in curve.points)
    return curve.has("bpp-payload") and any(m["bpp-payload"] != m.get("bpp") for m in means)


def _bd_rate(
    a: Pairs, b: Pairs, names: tuple[str, str], measure: Measure, method: str
) -> tuple[float, tuple[float, float]]:
    for name, pairs in zip(names, (a, b), strict=True):
        if len(pairs) < METHODS[method]:
            needs = f"{method} needs {METHODS[method]}"
            raise NoBdRate(f"{name} has too few points: {len(pairs)}, and {needs}. Add more.")
    # If the metric's direction is unknown, the anchor's slope gives it. LPIPS falls with the rate.
    metric, sign = measure.name, measure.sign or (1 if a[-1][1] > a[0][1] else -1)
    for name, pairs in zip(names, (a, b), strict=True):
        for (r0, q0), (r1, q1) in itertools.pairwise(pairs):
            if not 0 < r0 < r1 or sign * (q1 - q0) <= 0:
                raise NoBdRate(
                    f"{name} is not monotonic: {metric} is {q0:.5g} at a rate of {r0:.5g}, and "
                    f"{q1:.5g} at {r1:.5g}. Train the worse point further, or leave it out."
                )
    by_quality = [sorted((q, np.log10(r)) for r, q in side) for side in (a, b)]
    found = _mean_gap(by_quality[0], by_quality[1], method)
    if found is None:
        raise NoBdRate(
            f"the curves do not overlap in {metric}: {names[0]} runs from {a[0][1]:.4g} to "
            f"{a[-1][1]:.4g}, and {names[1]} from {b[0][1]:.4g} to {b[-1][1]:.4g}."
        )
    return 100 * (10 ** found[0] - 1), found[1]


def _mean_gap(a: Pairs, b: Pairs, method: str) -> tuple[float, tuple[float, float]] | None:
    """Return the mean of b's y less a's over their shared range of x, and that range."""
    low, high = max(a[0][0], b[0][0]), min(a[-1][0], b[-1][0])
    if low >= high:
        return None
    gap = _integral(b, low, high, method) - _integral(a, low, high, method)
    return float(gap / (high - low)), (low, high)


def _integral(pairs: Pairs, low: float, high: float, method: str) -> float:
    x, y = np.array(pairs).T
    if method == "cubic":  # the original: one least-squares polynomial
        area = np.polynomial.Polynomial.fit(x, y, 3).integ()
        return area(high) - area(low)
    # Through two points either is a line, and older SciPy's Akima needs three.
    spline = Akima1DInterpolator if method == "akima" and len(x) > 2 else PchipInterpolator
    return spline(x, y).integrate(low, high)


def _per_image(
    curves: tuple[Result, Result], keys: list[str], measure: Measure, method: str, notes: list[str]
) -> dict[str, float]:
    sides: list[dict[str, set[tuple[float, float]]]] = [defaultdict(set), defaultdict(set)]
    names, metric = {}, measure.name
    for side, curve, key in zip(sides, curves, keys, strict=True):
        for point in curve.points:
            for image, row in point.by_image.items():
                names[image] = row["name"]
                side[image].update(
                    [(row[key], row[metric])] if metric in row and key in row else []
                )
    shared = [image for image in sides[1] if image in sides[0]]
    found, noun = {}, curves[1].images.noun
    for image in shared:
        try:
            a, b = (sorted(side[image]) for side in sides)
            found[names[image]] = _bd_rate(a, b, ("", ""), measure, method)[0]
        except NoBdRate:
            continue
    if len(found) < len(shared):
        notes.append(
            f"{len(shared) - len(found)} of {len(shared)} {noun}s have no BD-rate of their own "
            f"(too few points, not monotonic, or no overlap), and are left out of the "
            f"per-{noun} mean."
        )
    return found


def _bootstrap(values: np.ndarray) -> tuple[float, float]:
    """Return the mean's 95% bootstrap interval, seeded and drawn in pieces to save memory."""
    generator, values = np.random.default_rng(0), np.sort(values)
    means = [generator.choice(values, (100, len(values))).mean(1) for _ in range(RESAMPLES // 100)]
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)
