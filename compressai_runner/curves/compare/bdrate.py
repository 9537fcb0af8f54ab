"""Compares two curves: by their Bjøntegaard deltas or, for a single point, by its gap in rate."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compressai_runner.curves.compare import interpolation, rates
from compressai_runner.curves.compare.interpolation import Rules, Side
from compressai_runner.curves.compare.settings import check_measure, check_settings
from compressai_runner.curves.compare.uncertainty import MIN_IMAGES, interval, margin_of_mean
from compressai_runner.curves.result import exact
from compressai_runner.curves.result.image_sets import check_same
from compressai_runner.curves.result.measures import RATE_UNITS, Measure, NoBdRate, axis_of
from compressai_runner.curves.result.remarks import remarks
from compressai_runner.curves.result.result import RATES, Result, measure_in
from compressai_runner.support.console import listed
from compressai_runner.support.notebook import plot, table

_USUAL_POINTS = 4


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
        names: The labels of the anchor and of the test curve, such as `JPEG (measured)`.
        counted: What the anchor's rate and the test curve's rate count, such as `whole files`.
        images: A description of the images or clips, such as `Kodak`.
        per_image: Each image's own BD-rate in percent, by name. It is empty unless both curves have
            a row for each image, and it leaves out images that have no BD-rate.
        per_image_mean: The mean of `per_image`, or None if that is empty.
        confidence: The 95% interval of that mean, over the choice of images. It is None unless
            `rate_interval` is over the images alone.
        notes: Sentences on what is left out or could not be checked, and what weakens the figure.
        unit: The unit of `quality` and `interval`, such as `dB`. It is empty if there is none.
        seeds: The number of seeds of which the anchor and the test curve are the means.
        rate_interval: The 95% interval of `rate`, in percent. It is None unless a curve has several
            seeds, or both have rows for four images or more. Two trained curves need seeds.
        rate_interval_over: What that interval accounts for: `seeds`, `images` or both, as in `seeds
            and images`.
        left_out: For each image that has no BD-rate of its own, by name, the reason.
        curves: The rate and the quality of each point that was compared, of the anchor and of the
            test curve.
        rate_unit: The unit of those rates: `bpp` or `kbit/s`.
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
    seeds: tuple[int, int] = (1, 1)
    rate_interval: tuple[float, float] | None = None
    rate_interval_over: str = ""
    left_out: dict[str, str] = field(default_factory=dict)
    curves: tuple[list[tuple[float, float]], ...] = field(default=(), repr=False)
    rate_unit: str = "bpp"

    def _repr_html_(self) -> str:
        """Show it in a notebook. The plot shades the range of quality that the figure is over."""
        measure = Measure(self.metric, self.unit)
        cells = {"Test": self.names[1], "Anchor": self.names[0], "BD-rate": f"{self.rate:+.2f}%"}
        if self.rate_interval:
            heading = f"95% interval, over {self.rate_interval_over}"
            cells[heading] = "{:+.2f}% to {:+.2f}%".format(*self.rate_interval)
        if self.quality is not None:
            cells[f"BD-{measure.title}"] = f"{self.quality:+.4f} {self.unit}"
        title = f"BD-rate in {measure.title} on {self.images}, by {self.method}"
        curves = [
            (name, _around(points, *self.interval))
            for name, points in zip(self.names, self.curves, strict=False)
        ]
        picture = plot(curves, f"Rate ({self.rate_unit})", measure.axis_title, self.interval)
        return table(title, [[*cells], [*cells.values()]], self.notes) + picture


@dataclass(frozen=True)
class RateGap:
    """Holds the test's extra rate, in percent, at the one quality that a single point has.

    The other attributes are as in `BdRate`.
    """

    rate: float
    at: float
    metric: str
    unit: str
    points: tuple[int, int]
    names: tuple[str, str]
    counted: tuple[str, str]
    images: str
    notes: tuple[str, ...]

    def __str__(self) -> str:
        return f"a rate gap of {self.rate:+.2f}% at {self.at:.4g} {self.unit}".rstrip()


def compare(anchor: Result, test: Result, metric: str, rules: Rules) -> BdRate | RateGap:
    """Compute the BD-rate of `test` against `anchor`, or the gap if one is a single point."""
    curves = anchor, test = rates.in_one_unit([anchor, test])
    measure = measure_in(curves, axis_of(metric))
    # First, since another range gives other pixels.
    of_settings = check_settings(anchor, test, rules.across_protocols)
    notes = check_same([(curve.name, curve.images) for curve in curves]) + of_settings
    notes += remarks(curves)
    sides = _sides(curves, measure, rules, notes)
    notes += check_measure(curves, measure)
    a, b = (side.pairs for side in sides)
    counted = [RATES["payload" if s.key == "bpp-payload" else s.curve.rate] for s in sides]
    facts: dict[str, Any] = {
        "metric": measure.name,
        "unit": measure.unit,
        "points": (len(a), len(b)),
        "names": (anchor.label, test.label),
        "counted": tuple(counted),
        "images": str(anchor.images if anchor.images.standard else test.images),
    }
    if min(len(a), len(b)) == 1 < max(len(a), len(b)):
        rate, at = interpolation.rate_gap(sides, measure)
        return RateGap(rate, at, notes=(*notes, *rates.check_units(curves, rate)), **facts)
    rate, covered = interpolation.rate_change(sides, measure, rules.method)
    notes += rates.check_units(curves, rate)
    if min(len(a), len(b)) < _USUAL_POINTS:
        notes.append(f"With under {_USUAL_POINTS} points on a curve, the figure is rough.")
    if covered[1] - covered[0] < abs(b[-1][1] - b[0][1]) / 2:
        notes.append(f"{anchor.name} covers under half of the range of {test.name}.")
    per_image, left_out = _per_image(sides, measure, rules, notes)
    gain = interpolation.quality_change(sides, rules.method)
    if gain and measure.sign * rate * gain > 0:
        notes.append(
            f"{test.name} and {anchor.name} cross: the BD-rate favours one, and the gain in "
            "quality the other."
        )
    spread, over = _interval(sides, measure, rules, notes)
    mean, confidence = statistics.fmean(per_image.values()) if per_image else None, None
    # With seeds, a narrower interval over the images alone would only mislead.
    if mean is not None and spread and "seeds" not in over:
        margin = margin_of_mean([*per_image.values()])
        confidence = None if margin is None else (mean - margin, mean + margin)
    return BdRate(
        rate=rate,
        quality=gain,
        method=rules.method,
        interval=covered,
        per_image=per_image,
        per_image_mean=mean,
        confidence=confidence,
        notes=tuple(notes),
        seeds=(len(anchor.seeds) or 1, len(test.seeds) or 1),
        rate_interval=spread,
        rate_interval_over=over,
        left_out=left_out,
        curves=(list(a), list(b)),
        rate_unit=RATE_UNITS.get(sides[0].key, "bpp"),
        **facts,
    )


def _around(
    points: list[tuple[float, float]], low: float, high: float
) -> list[tuple[float, float]]:
    """Return the points within a range of quality, and the nearest one on each side of it."""
    low = max((quality for _, quality in points if quality < low), default=low)
    high = min((quality for _, quality in points if quality > high), default=high)
    return [(rate, quality) for rate, quality in points if low <= quality <= high]


def verdict(found: BdRate) -> str:
    """Say in a few words whether a BD-rate's interval over seeds tells it from zero."""
    if not (found.rate_interval and "seeds" in found.rate_interval_over):
        return "needs seeds"
    low, high = found.rate_interval
    if low <= 0 <= high:
        return "not shown: interval holds 0"
    return "fewer bits" if high < 0 else "more bits"


def rate_at(curve: Result, psnr: float) -> float | None:
    """Return the curve's bpp at a mean PSNR, or None if that is beyond it."""
    return interpolation.rate_for(curve.pairs("psnr-rgb", "bpp"), psnr)


def _sides(
    curves: Sequence[Result], measure: Measure, rules: Rules, notes: list[str]
) -> Sequence[Side]:
    """Choose each curve's rate and the points to compare, and add notes on those choices."""
    rate_key, whole = rates.rate_to_compare(*curves), []
    # If one curve's rate leaves out headers, the other's headers are left out too.
    bare = rate_key == "bpp" and any(curve.rate in ("payload", "estimate") for curve in curves)
    for curve, other in (curves, curves[::-1]):
        key = "bpp-payload" if bare and _has_header(curve) else rate_key
        if key == "bpp-payload":
            notes.append(f"{other.label} counts no header, so that of {curve.name} is left out.")
        if measure.name not in curve.metrics:
            lacks = f"{curve.name} has no {measure.title}. It has: {listed(curve.metrics)}."
            if measure.name in other.networks:
                lacks += f" Evaluate it with --metrics {measure.name}."
            raise NoBdRate(lacks)
        whole.append(Side(curve, key, curve.pairs(measure.name, key)))
    try:
        sides = interpolation.usable(whole, measure, rules)
    except NoBdRate as fault:
        cure = "Train the worse point further, or compare without it by adding --rising-part."
        raise NoBdRate(f"{fault} {cure}") from None
    for side, used in zip(whole, sides, strict=True):
        if dropped := [f"{pair[0]:.4g}" for pair in sorted({*side.pairs} - {*used.pairs})]:
            notes.append(
                f"Only the rising part of {side.curve.name} counts. These rates are left out: "
                f"{listed(dropped)}."
            )
    return sides


def _interval(
    sides: Sequence[Side], measure: Measure, rules: Rules, notes: list[str]
) -> tuple[tuple[float, float] | None, str]:
    """Return the BD-rate's interval and what it is over, and add notes on what it cannot cover."""
    curves = anchor, test = [side.curve for side in sides]
    if anchor.is_trained and test.is_trained:
        if not (anchor.seeds or test.seeds):
            notes.append(
                "With one seed each, there is no interval or verdict: another seed may undo the "
                "difference. Train each variant with several seeds."
            )
            return None, ""
        if not (anchor.seeds and test.seeds):
            lone, other = (test, anchor) if anchor.seeds else (anchor, test)
            notes.append(
                f"{lone.name} has one seed, which is taken to vary like those of {other.name}."
            )
    if 0 < min(len(curve.points[0].rows) for curve in curves) < MIN_IMAGES:
        notes.append(
            f"There is no interval over the {test.images.noun}s, since that takes at least "
            f"{MIN_IMAGES}, and there {'are' if test.points[0].rows[1:] else 'is'} only "
            f"{len(test.points[0].rows)}."
        )
    return interval(sides, measure.name, rules.method) or (None, "")


def _has_header(curve: Result) -> bool:
    means = (point.means for point in curve.points)
    return curve.has("bpp-payload") and any(m["bpp-payload"] != m.get("bpp") for m in means)


def _per_image(
    sides: Sequence[Side], measure: Measure, rules: Rules, notes: list[str]
) -> tuple[dict[str, float], dict[str, str]]:
    """Return each image's own BD-rate by name, and the reason for each image that has none."""
    of_anchor, of_test = (_by_image(side, measure.name) for side in sides)
    if not all(any(side.pairs for side in own.values()) for own in (of_anchor, of_test)):
        return {}, {}  # as for FID, which is of the whole set
    anchor, test = (side.curve for side in sides)
    names = {image: row["name"] for point in test.points for image, row in point.by_image.items()}
    found, left_out = {}, {}
    for image in (image for image in of_test if image in of_anchor):
        try:
            usable = interpolation.usable([of_anchor[image], of_test[image]], measure, rules)
            found[names[image]] = interpolation.rate_change(usable, measure, rules.method)[0]
        except NoBdRate as reason:
            left_out[names[image]] = str(reason)
    if left_out:
        noun = test.images.noun
        notes.append(
            f"{len(left_out)} of {len(left_out) + len(found)} {noun}s have no BD-rate of their own "
            f"for {test.name} against {anchor.name}, and are left out of the per-{noun} mean."
        )
    return found, left_out


def _by_image(side: Side, metric: str) -> dict[str, Side]:
    """Return a side for each image, with that image's own points."""
    found: dict[str, set[tuple[float, float]]] = {}
    for point in side.curve.points:
        for image, row in point.by_image.items():
            pairs = found.setdefault(image, set())
            if exact.is_in_mean(row, side.key, metric):
                pairs.add((row[side.key], row[metric]))
    return {image: replace(side, pairs=sorted(pairs)) for image, pairs in found.items()}
