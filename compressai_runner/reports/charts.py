"""A section's charts, before they are drawn for the page or for paper."""

import math
import textwrap
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from compressai_runner.curves.result import Curve, axis_title, metric_title, shared_rate_key
from compressai_runner.reports.sections import Section
from compressai_runner.reports.tables import COSTS, cost

# Okabe and Ito's colours, which colour-blind readers tell apart; markers do that in gray print.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a")
_ANCHOR_COLOURS = ("#222222", "#777777", "#8c6d31", "#4b6a88")
_DASHES = ("dash", "dot", "dashdot")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross")
_MAX_MARKERS = 60
_MAX_CLIPS = 12

Range = tuple[float, float]


@dataclass(frozen=True)
class Series:
    label: str
    points: list[tuple[float, float]]
    colour: str
    marker: str
    dash: str

    def label_lines(self, width: int) -> list[str]:
        return textwrap.wrap(self.label, width, max_lines=4, break_on_hyphens=False)


@dataclass(frozen=True)
class Chart:
    """With `ranges`, a chart of curves; without, of single points on a logarithmic x."""

    name: str
    title: str
    x_title: str
    y_title: str
    series: list[Series]
    ranges: tuple[Range, Range] | None = None

    @property
    def has_markers(self) -> bool:
        return all(len(each.points) <= _MAX_MARKERS for each in self.series)


def rate_distortion(section: Section, metric: str) -> Chart:
    subjects = [curve for curve in section.tests or section.anchors if metric in curve.metrics]
    key = (
        shared_rate_key([c for c in section.curves if metric in c.metrics]) or subjects[0].rate_key
    )
    drawn = [curve for curve in section.curves if metric in curve.metrics and curve.has(key)]
    series = [_series(section, curve, curve.pairs(metric, key)) for curve in drawn]
    # Anchors run on to several bits a pixel, which would squeeze the results into a corner.
    rates = [rate for curve in subjects if curve.has(key) for rate, _ in curve.pairs(metric, key)]
    right = max(1.15 * max(rates), *(1.05 * each.points[:2][-1][0] for each in series))
    shown = [y for each in series for y in _heights(each.points, right)]
    margin = 0.06 * (max(shown) - min(shown)) or 1
    ranges = (0.0, right), (min(shown) - margin, max(shown) + margin)
    titles = axis_title(key), axis_title(metric)
    return Chart(f"rd-{metric}", metric_title(metric), *titles, series, ranges)


def by_frame(section: Section) -> list[Chart]:
    """For the first clips: each curve at its rate nearest to the first curve's middle one."""
    offers: dict[str, list[tuple[Curve, list[dict[str, Any]]]]] = defaultdict(list)
    for curve in section.curves:
        for clip in list(curve.points[0].rows)[:_MAX_CLIPS]:
            rows = [point.rows.get(clip, {}) for point in curve.by_rate]
            if rows := [row for row in rows if row.get("bpp", 0) > 0 and _frames(row)]:
                offers[clip].append((curve, rows))
    charts = []
    for number, curves in enumerate(offers.values(), 1):
        first, lines = curves[0][1][len(curves[0][1]) // 2], []
        for curve, rows in curves:
            row = min(rows, key=lambda row: abs(math.log(row["bpp"] / first["bpp"])))
            label = f"{curve.label}, {row['bpp']:.3f} bpp"
            lines.append(replace(_series(section, curve, _frames(row)), label=label))
        frames, heights = zip(*(point for line in lines for point in line.points), strict=True)
        ranges = (0.0, max(frames) + 1.0), (min(heights) - 0.5, max(heights) + 0.5)
        titles = first["name"], "Frame", axis_title("psnr-rgb")
        charts.append(Chart(f"frames-{number}", *titles, lines, ranges))
    return charts


def _frames(row: dict[str, Any]) -> list[tuple[float, float]]:
    frames = enumerate(row.get("frames", ()), 1)
    return [(number, frame["psnr-rgb"]) for number, frame in frames if "psnr-rgb" in frame]


def trade_off(section: Section, key: str) -> Chart:
    """BD-rate against one of COSTS. The first anchor is at 0%."""
    gains = [(c, found.rate) for c in section.tests if (found := section.main_figure(c))]
    gains += [(section.anchors[0], 0.0)] if gains else []
    costs = [(curve, cost(curve, key) or 0, gain) for curve, gain in gains]
    series = [_series(section, curve, [(x, y)]) for curve, x, y in costs if x > 0]
    title = f"BD-rate against {section.anchors[0].label}" if series else ""
    y_title = f"BD-rate in {metric_title(section.metrics[0])} (%)" if series else ""
    return Chart(f"cost-{key}", title, COSTS[key][0], y_title, series)


def log_ticks(chart: Chart) -> list[float]:
    """Round values that enclose the chart's x, since a narrow range holds no power of ten."""
    xs = [x for each in chart.series for x, _ in each.points]
    low, high = min(xs) / 1.1, max(xs) * 1.1
    steps = (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [step * 10.0**power for power in powers for step in steps]
    first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    return [tick for tick in ticks if first <= tick <= last]


def _heights(points: list[tuple[float, float]], right: float) -> list[float]:
    """A curve's y up to `right`, including where it leaves the chart."""
    inside = [(x, y) for x, y in points if x <= right]
    heights = [y for _, y in inside]
    if len(inside) < len(points):
        (x0, y0), (x1, y1) = inside[-1], points[len(inside)]
        heights.append(y0 + (y1 - y0) * (right - x0) / (x1 - x0))
    return heights


def _series(section: Section, curve: Curve, points: list[Any]) -> Series:
    """A curve looks the same in every chart of its section."""
    place = next(n for n, each in enumerate(section.curves) if each is curve)
    anchor = place - len(section.tests)
    colour = _COLOURS[place % len(_COLOURS)]
    if anchor >= 0:
        colour = _ANCHOR_COLOURS[anchor % len(_ANCHOR_COLOURS)]
    dash = "solid" if anchor < 0 else _DASHES[anchor % len(_DASHES)]
    return Series(curve.label, points, colour, _MARKERS[place % len(_MARKERS)], dash)
