"""Draws a chart as a vector PDF that fits one column of a two-column paper."""

import io
import itertools
import warnings
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, ScaledTranslation

from compressai_runner.reports.styles import MARKERS
from compressai_runner.visuals.charts import Chart, log_ticks
from compressai_runner.visuals.labels import shortened, wrapped

WIDTH, HEIGHT = 3.4, 2.55  # inches, without a legend below the axes
# An inset's sides, as shares of the axes', in the order in which they are tried.
_INSET_SIDES = 0.4, 0.34, 0.28
# Where there is no room for it: its place above the axes, in inches from their upper left corner.
_INSET_ABOVE = 0.5, 0.2, 1.8, 0.9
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
            (title,) = shortened([chart.title])  # it names the anchor
            axes.set_title("\n".join(wrapped(title, 56)), size=8)
        _add_inset(figure, axes, chart)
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


def _is_clear(axes: Axes, box: Bbox) -> bool:
    """Return whether no curve or band passes through a box, which is in shares of the axes."""
    paths = [(line.get_path(), False) for line in axes.lines]
    paths += [(path, True) for band in axes.collections for path in band.get_paths()]
    box = box.transformed(axes.transLimits.inverted())
    return not any(path.intersects_bbox(box, filled) for path, filled in paths)


def _free_corner(axes: Axes, zoomed: Bbox) -> tuple[float, float, float, float] | None:
    """Return the largest place for an inset that hides no curve, nor the part that it enlarges."""
    for side in _INSET_SIDES:
        for left, bottom in itertools.product((0.97 - side, 0.11), (0.09, 0.97 - side)):
            # With its ticks' labels, and room for a marker that passes by.
            taken = Bbox.from_bounds(left - 0.1, bottom - 0.08, side + 0.12, side + 0.1)
            if _is_clear(axes, taken) and not taken.overlaps(zoomed):
                return left, bottom, side, side
    return None


def _add_inset(figure: Figure, axes: Axes, chart: Chart) -> None:
    if not chart.inset:
        return
    across, up = chart.inset
    zoomed = Bbox.from_extents(across[0], up[0], across[1], up[1]).transformed(axes.transLimits)
    if corner := _free_corner(axes, zoomed):
        inset = axes.inset_axes(corner)
    else:
        inches = figure.dpi_scale_trans + ScaledTranslation(0, 1, axes.transAxes)  # type: ignore[arg-type]
        inset = axes.inset_axes(_INSET_ABOVE, transform=inches)
        figure.set_figheight(HEIGHT + _INSET_ABOVE[1] + _INSET_ABOVE[3])
    inset.set(xlim=across, ylim=up)
    _draw(inset, chart)
    inset.tick_params(labelsize=6, length=2, pad=1)
    for axis in (inset.xaxis, inset.yaxis):
        axis.set_major_locator(MaxNLocator(3))
    axes.indicate_inset_zoom(inset, edgecolor="#555555", linewidth=0.5)


def _add_legend(figure: Figure, axes: Axes, chart: Chart) -> None:
    """Put the legend into the axes if it hides no curve, or else below, in a taller figure."""
    labels = ["\n".join(lines) for lines in chart.legend(52)]

    def legend(owner: Any, **options: Any) -> Legend:
        made = owner.legend(
            axes.lines[: len(labels)], ["-"] * len(labels), handlelength=2.6, **options
        )
        for text, label in zip(made.get_texts(), labels, strict=True):
            text.set_text(label)  # `legend` itself would drop a name that starts with `_`
        return made

    if chart.ranges and not chart.inset and len(labels) <= 5 and max(map(len, labels)) <= 28:
        inside = legend(axes, loc="best", edgecolor="none")
        if _is_clear(axes, inside.get_window_extent().transformed(axes.transAxes.inverted())):
            return
        inside.remove()
    for columns in (4, 3, 2, 1):
        below = legend(
            figure, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1
        )
        box = below.get_window_extent()
        if box.width / figure.dpi <= WIDTH - 0.1 or columns == 1:
            figure.set_figheight(figure.get_figheight() + box.height / figure.dpi + 0.08)
            return
        below.remove()
