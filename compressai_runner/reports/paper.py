"""Draws a chart as a vector PDF that fits one column of a two-column paper."""

import io
import textwrap
import warnings
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from compressai_runner.visuals.charts import Chart, log_ticks

WIDTH, HEIGHT = 3.4, 2.55  # inches
_LEGEND_LINE = 0.135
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
_MARKERS = {
    "circle": "o",
    "square": "s",
    "diamond": "D",
    "triangle-up": "^",
    "triangle-down": "v",
    "cross": "P",
}
_DASHES = {"solid": "-", "dash": "--", "dot": ":", "dashdot": "-."}


def pdf(chart: Chart) -> bytes:
    """Draw a chart with Matplotlib, and return the PDF file's bytes."""
    labels = ["\n".join(each.label_lines(56)) for each in chart.series]
    longest = max(map(len, labels))
    # A rising curve leaves the lower right free for a small legend; others go below the axes.
    inside = chart.ranges is not None and len(labels) <= 7 and longest <= 28
    columns = 2 if longest <= 26 and not inside else 1
    lines = 0 if inside else -(-sum(label.count("\n") + 1 for label in labels) // columns)
    file = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # drawn as a box; see the manual
        figure = Figure((WIDTH, HEIGHT + lines * _LEGEND_LINE), layout="constrained")
        axes = figure.subplots()
        for each in chart.series:
            axes.plot(
                *zip(*each.points, strict=True), color=each.colour,
                marker=_MARKERS[str(each.marker)],
                linestyle=_DASHES[str(each.dash)] if chart.ranges else "",
                markersize=2.8 * chart.has_markers if chart.ranges else 5,
                zorder=3 if each.dash == "solid" else 2,
            )  # fmt: skip
        axes.set(xlabel=chart.x_title, ylabel=chart.y_title)
        if chart.ranges:
            axes.set(xlim=chart.ranges[0], ylim=chart.ranges[1])
        else:
            ticks = log_ticks(chart)
            axes.set(xscale="log", xlim=(ticks[0], ticks[-1]), ymargin=0.12)
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
            axes.set_title(textwrap.fill(chart.title, 56, max_lines=2), size=8)  # names the anchor
        blank = ["-"] * len(labels)
        if inside:
            legend = axes.legend(axes.lines, blank, loc="best", edgecolor="none")
        else:
            place: Any = "outside lower center"
            legend = figure.legend(axes.lines, blank, loc=place, ncols=columns, frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # `legend` itself would drop a name that starts with `_`
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()
