"""Builds a section's charts as data, which the page and the PDF figures then draw."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from compressai_runner.curves.of_runs.seeds import band
from compressai_runner.curves.result.measures import Measure
from compressai_runner.curves.result.result import Result, shared_rate_key
from compressai_runner.reports.sections import Section
from compressai_runner.reports.styles import styles
from compressai_runner.reports.tables import COSTS, cost, timed_alike
from compressai_runner.reports.view import View
from compressai_runner.visuals.charts import Chart, Series, rate_distortion

_MAX_CLIPS = 12


def curves(section: Section, metric: str, view: View | None = None) -> Chart:
    """Chart all the curves that have this metric, by default over the rates of the results."""
    subjects = [curve for curve in section.tests or section.anchors if metric in curve.metrics]
    having = [curve for curve in section.curves if metric in curve.metrics]
    key = shared_rate_key(having) or section.curves[0].rate_key
    key = key if any(curve.has(key) for curve in subjects) else subjects[0].rate_key
    series = [
        replace(_series(section, curve, curve.pairs(metric, key)), band=band(curve, metric, key))
        for curve in having
        if curve.has(key)
    ]
    rates = [rate for curve in subjects if curve.has(key) for rate, _ in curve.pairs(metric, key)]
    chart = rate_distortion(series, section.measure(metric), key, 1.15 * max(rates))
    results = sum(curve.has(key) for curve in subjects)
    return view.applied(chart, metric, metric == section.metrics[0], results) if view else chart


def by_frame(section: Section) -> list[Chart]:
    """Chart PSNR by frame for each of the first clips.

    Each curve is shown at the rate nearest to the first curve's middle rate.
    """
    offers: dict[str, list[tuple[Result, list[dict[str, Any]]]]] = defaultdict(list)
    for curve in section.curves:
        for clip in list(curve.points[0].by_image)[:_MAX_CLIPS]:
            rows = [point.by_image.get(clip, {}) for point in curve.by_rate]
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
        titles = first["name"], "Frame", Measure.named("psnr-rgb").heading()
        charts.append(Chart(f"frames-{number}", *titles, lines, ranges))
    return charts


def _frames(row: dict[str, Any]) -> list[tuple[float, float]]:
    frames = enumerate(row.get("frames", ()), 1)
    return [(number, frame["psnr-rgb"]) for number, frame in frames if "psnr-rgb" in frame]


def trade_off(section: Section, key: str) -> Chart:
    """Chart each curve's BD-rate against the cost `key` of `COSTS`. The first anchor is at 0%.

    A chart of times has only the curves of one machine.
    """
    gains = [(c, found.rate) for c in section.tests if (found := section.main_figure(c))]
    if gains:
        gains.append((section.anchors[0], 0.0))
    if key.endswith("_time"):
        alike = timed_alike(section)
        gains = [(curve, gain) for curve, gain in gains if curve.label in alike]
    costs = [(curve, cost(curve, key) or 0, gain) for curve, gain in gains]
    series = [_series(section, curve, [(x, y)]) for curve, x, y in costs if x > 0]
    title = f"BD-rate against {section.anchors[0].label}" if series else ""
    y_title = f"BD-rate in {Measure(section.metrics[0]).title} (%)" if series else ""
    return Chart(f"cost-{key}", title, COSTS[key][0], y_title, series)


def _series(section: Section, curve: Result, points: list[Any]) -> Series:
    """Return points as a series, styled the same for this curve in every chart of its section."""
    place = next(n for n, each in enumerate(section.curves) if each is curve)
    return Series(curve.label, points, *styles(len(section.tests), len(section.anchors))[place])
