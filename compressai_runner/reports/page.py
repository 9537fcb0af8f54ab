"""The report's one page. It holds all that it needs, Plotly included."""

import html
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from compressai_runner.reports.charts import Chart, log_ticks


def page(parts: Sequence[Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        parts=parts, plotly=get_plotlyjs(), figure=plotly_figure, zip=zip
    )


def _text(words: str) -> str:
    """Plotly reads a few tags in any text."""
    return html.escape(words, quote=False)


def plotly_figure(chart: Chart) -> dict[str, Any]:
    traces = [
        {
            "x": [x for x, _ in each.points],
            "y": [y for _, y in each.points],
            "name": "<br>".join(map(_text, each.label_lines(40))),
            "mode": "lines" + "+markers" * chart.has_markers if chart.ranges else "markers",
            "line": {"color": each.colour, "dash": each.dash, "width": 1.8},
            "marker": {
                "color": each.colour,
                "symbol": each.marker,
                "size": 7 if chart.ranges else 12,
            },
            "hovertemplate": "%{fullData.name}<br>%{x:.4~g}, %{y:.4~g}<extra></extra>",
        }
        for each in chart.series
    ]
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
    lines = sum(len(each.label_lines(40)) for each in chart.series)
    layout = {
        "xaxis": x,
        "yaxis": y,
        "height": 380 + 16 * min(lines, 20),
        "margin": {"t": 28, "r": 14, "b": 52, "l": 52},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1d2330"},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        "hovermode": "closest",
    }
    return {"data": traces, "layout": layout}
