"""Draws a chart as a vector PDF that fits one column of a two-column paper."""

import io
import textwrap
import warnings
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import MaxNLocator

from compressai_runner.reports.styles import MARKERS
from compressai_runner.visuals.charts import Chart, log_ticks

WIDTH, HEIGHT = 3.4, 2.55  # inches, without a legend below the axes
# The lower right, which rising curves leave free, in shares of the axes. Others leave the upper.
_INSET = 0.56, 0.1, 0.41, 0.4
_STYLE: dict[str, Any] = {
    "pdf.fonttype": 42,  # TrueType: publishers refuse the default, Type 3
    "text.parse_math": False,  # `$x$` in a name is text
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 8,
    "legend.fontsize": 7,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "grid.color": "#e2e2e2",
    "grid.linewidth": 0.4,
    "lines.linewidth": 1.0,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
}
_DASHES: dict[str, Any] = {
    "solid": "-",
    "dash": "--",
    "dot": ":",
    "dashdot": "-.",
    "longdash": (0, (8, 1.5)),
    "longdashdot": (0, (8, 1.5, 1, 1.5)),
}


def pdf(chart: Chart) -> bytes:
    """Draw a chart with Matplotlib, and return the PDF file's bytes."""
    file = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # drawn as a box; see the manual
        figure = Figure((WIDTH, HEIGHT), layout="constrained")
        axes = figure.subplots()
        _draw(axes, chart)
        axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
        if chart.ranges:
            axes.set(xlim=chart.ranges[0], ylim=chart.ranges[1])
        else:
            ticks = log_ticks(chart)
            axes.set(xscale="log", xlim=(ticks[0], ticks[-1]), ymargin=0.12)
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
            axes.set_title(textwrap.fill(chart.title, 56, max_lines=2), size=8)  # names the anchor
        _add_inset(axes, chart)
        _add_legend(figure, axes, chart)
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def _draw(axes: Axes, chart: Chart) -> None:
    size = 3.4 if chart.has_markers else 0.0
    for each in chart.series:
        if each.band:
            rates, lows, highs = zip(*each.band, strict=True)
            axes.fill_between(rates, lows, highs, color=each.colour, alpha=0.25, lw=0)
        axes.plot(
            *zip(*each.points, strict=True),
            color=each.colour,
            marker=MARKERS[str(each.marker)],
            linestyle=_DASHES[str(each.dash)] if chart.ranges else "",
            markersize=size if chart.ranges else 5,
            markeredgewidth=0.5,
            zorder=3 if each.dash == "solid" else 2,
        )


def _add_inset(axes: Axes, chart: Chart) -> None:
    if not chart.inset:
        return
    (left, bottom, width, height), points = _INSET, chart.series[0].points
    bottom = bottom if points[-1][1] >= points[0][1] else 0.97 - height
    inset = axes.inset_axes((left, bottom, width, height), xlim=chart.inset[0], ylim=chart.inset[1])
    _draw(inset, chart)
    inset.tick_params(labelsize=6, length=2, pad=1)
    for axis in (inset.xaxis, inset.yaxis):
        axis.set_major_locator(MaxNLocator(3))
    axes.indicate_inset_zoom(inset, edgecolor="#555555", linewidth=0.5)


def _add_legend(figure: Figure, axes: Axes, chart: Chart) -> None:
    """Put a small legend into the axes, and any other below them, making the figure taller."""
    labels = ["\n".join(each.label_lines(52)) for each in chart.series]

    def legend(owner: Any, **options: Any) -> Legend:
        made = owner.legend(
            axes.lines[: len(labels)], ["-"] * len(labels), handlelength=2.6, **options
        )
        for text, label in zip(made.get_texts(), labels, strict=True):
            text.set_text(label)  # `legend` itself would drop a name that starts with `_`
        return made

    if chart.ranges and not chart.inset and len(labels) <= 5 and max(map(len, labels)) <= 28:
        legend(axes, loc="best", edgecolor="none")
        return
    for columns in (4, 3, 2, 1):
        below = legend(
            figure, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1
        )
        box = below.get_window_extent()
        if box.width / figure.dpi <= WIDTH - 0.1 or columns == 1:
            figure.set_figheight(HEIGHT + box.height / figure.dpi + 0.08)
            return
        below.remove()
