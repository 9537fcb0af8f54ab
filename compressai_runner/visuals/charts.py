"""Describes charts as plain data, and draws them with Plotly for reports and for Aim."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from compressai_runner.curves.result.measures import RATE_TITLES, Measure
from compressai_runner.visuals.labels import shortened, wrapped

_MAX_MARKERS = 60
# What Aim's Figures tab has room for in a window of 1280 pixels.
_TABLE_WIDTH, _TABLE_LETTERS = 800, 120

Range = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """One line of a chart. Without a `marker` it is only a line, and without a `dash` only dots."""

    label: str
    points: list[tuple[float, float]]
    colour: str | None
    marker: str | None
    dash: str | None
    #: What hovering over each point shows.
    texts: Sequence[str] = ()
    faint: bool = False
    #: Whether it starts hidden, until it is clicked in the legend.
    hidden: bool = False
    #: A shaded band around it, as x with the lowest and the highest y there.
    band: Sequence[tuple[float, float, float]] = ()


@dataclass(frozen=True)
class Chart:
    """Holds a chart's titles and series.

    With axis `ranges` it shows curves. Without them it shows single points, on a logarithmic x.
    """

    name: str
    title: str
    x_title: str
    y_title: str
    series: list[Series]
    ranges: tuple[Range, Range] | None = None
    #: The ranges of a zoomed part, which a PDF shows inside the chart.
    inset: tuple[Range, Range] | None = None

    @property
    def has_markers(self) -> bool:
        """Whether every curve has few enough points for them to be marked."""
        return all(
            len(each.points) <= _MAX_MARKERS for each in self.series if each.marker and each.dash
        )

    def legend(self, letters: int) -> list[list[str]]:
        """Return the lines of each series' label, of at most so many letters."""
        return [wrapped(name, letters) for name in shortened([each.label for each in self.series])]


def rate_distortion(series: list[Series], measure: Measure, rate_key: str, right: float) -> Chart:
    """Build a chart of curves up to the rate `right`, or far enough to show two points of each.

    Anchors run on to several bits a pixel, which would squeeze a model's curve into a corner.
    """
    drawn = [sorted(each.points) for each in series if each.points and not each.hidden]
    right = max(right, *(1.05 * points[:2][-1][0] for points in drawn))
    ranges = (0.0, right), height_range(series, (0.0, right)) or (0.0, 1.0)
    titles = measure.title, RATE_TITLES[rate_key], measure.axis_title
    return Chart(f"rd-{measure.name}", *titles, series, ranges)


def height_range(series: Sequence[Series], across: Range) -> Range | None:
    """Return a range of y that shows the curves and bands over a range of x, if any is there."""
    heights: list[float] = []
    for each in (each for each in series if each.points and not each.hidden):
        xs, ys = zip(*sorted(each.points), strict=True)
        inside = [x for x in (*xs, *across) if max(across[0], xs[0]) <= x <= min(across[1], xs[-1])]
        heights += [y for x, y in each.points if across[0] <= x <= across[1]]
        heights += np.interp(inside, xs, ys).tolist()  # where it enters and leaves too
        heights += [y for x, *edges in each.band if across[0] <= x <= across[1] for y in edges]
    if not heights:
        return None
    margin = 0.06 * (max(heights) - min(heights)) or 1
    return min(heights) - margin, max(heights) + margin


def log_ticks(chart: Chart) -> list[float]:
    """Return round ticks that enclose the chart's x values, for a logarithmic axis.

    A narrow range may hold no power of ten, so it gets ticks at 2 and 5 times those too.
    """
    xs = [x for each in chart.series for x, _ in each.points]
    low, high = min(xs) / 1.1, max(xs) * 1.1
    steps = (1, 2, 5) if high / low < 300 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [step * 10.0**power for power in powers for step in steps]
    first, last = max(t for t in ticks if t <= low), min(t for t in ticks if t >= high)
    return [tick for tick in ticks if first <= tick <= last]


def plotly_json(chart: Chart) -> dict[str, Any]:
    """Return a chart as Plotly's JSON. It holds lists, because Aim draws arrays blank."""
    axis = {"gridcolor": "#e9ebef", "linecolor": "#aab0ba", "showline": True, "automargin": True}
    x: dict[str, Any] = axis | {"title": {"text": _text(chart.x_title), "standoff": 8}}
    y: dict[str, Any] = axis | {"title": {"text": _text(chart.y_title), "standoff": 8}}
    if chart.ranges:
        x |= {"range": chart.ranges[0], "zeroline": False}
        y |= {"range": chart.ranges[1], "zeroline": False}
    else:
        ticks = log_ticks(chart)
        x |= {"type": "log", "tickvals": ticks, "range": [math.log10(ticks[n]) for n in (0, -1)]}
        y |= {"zerolinecolor": "#aab0ba"}
    layout = {
        "xaxis": x,
        "yaxis": y,
        "margin": {"t": 28, "r": 14, "b": 52, "l": 52},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1d2330"},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "xref": "container", "y": 0, "yref": "container"}
        | {"yanchor": "bottom", "maxheight": 10_000, "tracegroupgap": 0},
        "hovermode": "closest",
    }
    bands = [_band(each) for each in chart.series if each.band]
    named = zip(chart.series, chart.legend(32), strict=True)
    traces = [_trace(each, lines, chart) for each, lines in named]
    return {"data": [*bands, *traces], "layout": layout}


def logged_figure(chart: Chart, title: str) -> go.Figure:
    """Return a chart as a figure for the loggers."""
    figure = plotly_json(chart)
    del figure["layout"]["legend"]  # Aim's older Plotly would draw it over the curves
    layout = {"template": "none", "title": _text(title), "margin_t": 50}
    layout |= {"hoverlabel": {"bgcolor": "white"}}
    return go.Figure(figure).update_layout(**layout)


def logged_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], notes: Sequence[str] = ()
) -> go.Figure:
    """Return a table of text as a figure for the loggers, since Aim has no tables of its own."""
    columns = [shortened(column) for column in zip(*rows, strict=True)]
    widths = [4 + min(40, max(map(len, [header[n], *each]))) for n, each in enumerate(columns)]
    # Plotly breaks a cell only at its spaces, and hides the rest of a long name.
    letters = [max(12, _TABLE_LETTERS * width // sum(widths) - 3) for width in widths]
    cells = [[wrapped(cell, letters[n]) for cell in each] for n, each in enumerate(columns)]
    height = sum(29 + 16 * max(map(len, row)) for row in zip(*cells, strict=True))
    style = {"align": "left", "line": {"color": "#e9ebef"}, "height": 26}
    table = go.Table(
        columnwidth=widths,
        header={"values": [f"<b>{_text(each)}</b>" for each in header], **style},
        cells={"values": [[*map(_lines, column)] for column in cells], **style},
    )
    lines = [line for note in notes for line in wrapped(note, _TABLE_LETTERS)]
    margin = {"t": 50, "r": 14, "b": 14 + 18 * len(lines), "l": 14}
    size = {"width": _TABLE_WIDTH, "height": 136 + height + margin["b"]}
    figure = go.Figure(table, {"title": _text(title), "margin": margin, "template": "none"} | size)
    if lines:
        place = {"x": 0, "y": 0, "xref": "paper", "yref": "paper", "yanchor": "top"}
        figure.add_annotation(text=_lines(lines), showarrow=False, align="left", **place)
    return figure


def _trace(series: Series, label: list[str], chart: Chart) -> dict[str, Any]:
    line, size = series.dash and chart.ranges, 7 if chart.ranges else 12
    markers = series.marker and (chart.has_markers or not line)
    hover = "%{fullData.name}<br>%{text}<br>" if series.texts else "%{fullData.name}<br>"
    x, y = (_text(title).replace("%{", "%&#123;") for title in (chart.x_title, chart.y_title))
    return {
        "x": [x for x, _ in series.points],
        "y": [y for _, y in series.points],
        "name": _lines(label),
        **({"legendgroup": series.label} if series.band else {}),  # a click hides its band too
        "text": [*map(_text, series.texts)],
        "mode": "lines+markers" if line and markers else "lines" if line else "markers",
        "line": {"color": series.colour, "dash": series.dash, "width": 1.8},
        "marker": {"color": series.colour, "symbol": series.marker, "size": size},
        "opacity": 0.4 if series.faint else 1,
        "visible": "legendonly" if series.hidden else True,
        "hovertemplate": f"{hover}{x}: %{{x:.5~r}}<br>{y}: %{{y:.4~r}}<extra></extra>",
    }


def _band(series: Series) -> dict[str, Any]:
    xs, lows, highs = map(list, zip(*series.band, strict=True))
    return {
        "x": xs + xs[::-1],
        "y": lows + highs[::-1],
        "mode": "lines",
        "fill": "toself",
        "fillcolor": series.colour,
        "line": {"width": 0},
        "opacity": 0.25,
        "legendgroup": series.label,
        "showlegend": False,
        "hoverinfo": "skip",
    }


def _lines(lines: Sequence[str]) -> str:
    return "<br>".join(map(_text, lines))


def _text(words: str) -> str:
    """Escape a user's text, since Plotly reads a few tags in any text."""
    return html.escape(words, quote=False)
