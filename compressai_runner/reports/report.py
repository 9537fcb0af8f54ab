"""Turns results into a folder with a web page, PDF figures and tables."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from compressai_runner.curves.compare.interpolation import Rules
from compressai_runner.curves.named import split_title
from compressai_runner.curves.read.headings import Columns
from compressai_runner.curves.result.result import Result
from compressai_runner.reports import charts, tables
from compressai_runner.reports.folder import check_folder, loss, write_folder
from compressai_runner.reports.formats import FORMATS, curve_points
from compressai_runner.reports.gallery import Gallery, build_gallery
from compressai_runner.reports.paper import pdf
from compressai_runner.reports.sections import Section, build_sections
from compressai_runner.reports.tables import Table
from compressai_runner.reports.view import View
from compressai_runner.support.console import warn
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import slug, typed_path
from compressai_runner.support.outputs import Output
from compressai_runner.visuals.charts import Chart, plotly_json

Names = str | Path | Sequence[str | Path]


def report(
    results: Names,
    anchor: Names | None,
    out: str | Path,
    *,
    method: str = "pchip",
    crops: bool = True,
    run_code: bool = False,
    baseline: str | None = None,
    columns: str | Sequence[str] | None = None,
    rising_part: bool = False,
    across_protocols: bool = False,
    rate_range: tuple[float, float] | None = None,
    quality_range: tuple[float, float] | Mapping[str, tuple[float, float]] | None = None,
    inset: tuple[float, float] | None = None,
    force: bool = False,
) -> Path:
    """Write a report that compares rate-distortion curves: a web page, PDF figures and tables.

    Args:
        results: One or several result files, tables, run folders, folders of runs, published curves
            such as `elic`, or standard codecs such as `hevc`, which are measured on the others'
            images. Runs that differ only in their seed give one curve, with a band. `Ours=` in
            front of a file or a folder names its curve.
        anchor: One or several curves to compute BD-rates against, named as in `results`. With None,
            the first curve on each set of images is the anchor.
        out: The folder to write. It must be new or empty, or hold an earlier report whose
            curves, other than anchors, are all in this one.
        method: How curves are interpolated for BD-rates: `pchip`, `akima` or `cubic`.
        crops: Whether to show zoomed crops, for which some images are coded again.
        run_code: Whether the crops may import the code that a run's config names, such as its own
            model class, and run an outside encoder. Otherwise, such a curve gets no crops.
        baseline: The name of the curve that the ablation table compares the variants with. By
            default, the first trained one among the anchors or, else, the results.
        columns: What a file's columns hold, where it does not say, as for `bd_rate`.
        rising_part: Whether BD-rates leave out points that are no better than one with fewer bits.
        across_protocols: Whether to compare video curves that differ in their intra period, frames,
            chroma filter or reset period. The page and its tables then say how they differ.
        rate_range: The lowest and the highest rate that the charts show.
        quality_range: The same for the first metric's chart, or a mapping of such ranges by metric.
        inset: A range of rates, which each PDF of the curves also shows enlarged.
        force: Whether to write into `out`, whatever it holds. Only an earlier report's files, and
            those with the names of the new one's, are lost.

    Returns:
        The path of the page, `index.html` in `out`.

    Raises:
        InputError: If there are no results, a result or anchor cannot be read or compared, `method`
            is unknown, or `out` is not a folder that the report may write to.
        RunError: If a standard codec fails while it is measured.
    """
    if not results:
        raise InputError("name at least one result file or run.")
    rules = Rules.checked(method, rising_part, across_protocols)
    view = View.checked(rate_range, quality_range, inset)
    names = _listed(results), _listed(anchor or [])
    folder = Output(typed_path(out), force)
    check_folder(folder, [typed_path(split_title(name)[1]) for name in (*names[0], *names[1])])
    sections = build_sections(*names, rules, Columns(columns), baseline)
    view.check_metrics([metric for section in sections for metric in section.metrics])
    return write_report(sections, folder, view, crops, run_code)


def write_report(
    sections: Sequence[Section], out: Output, view: View, crops: bool, run_code: bool
) -> Path:
    """Write the report of sections whose curves are compared already, and return its page."""
    out.check(lambda folder: loss(folder, sections))
    parts: list[Part] = []
    for section in sections:
        prefix = slug(section.images.standard or section.images.title)[:60] or "images"
        while prefix in (part.prefix for part in parts):
            prefix += f"-{len(parts) + 1}"
        parts.append(Part(section, prefix, view, build_gallery(section, crops, run_code)))
    notes = (note for part in parts for note in (*part.notes, *part.gallery.warnings[:1]))
    for note in dict.fromkeys(notes):
        warn(note)
    files = {name: content for part in parts for name, content in part.files()}
    write_folder(out, files | {"index.html": _bytes(without_values(_page(parts)))}, sections)
    return out.path / "index.html"


class Part:
    """The charts, tables and pictures that the report shows for one set of images."""

    def __init__(self, section: Section, prefix: str, view: View, gallery: Gallery) -> None:
        self.prefix, self.gallery = prefix, gallery
        self.images, self.notes = section.images, section.notes
        self.frames, self.clips = charts.by_frame(section), tables.clips(section)
        self.curves = [charts.curves(section, metric, view) for metric in section.metrics]
        self.has_seeds = any(curve.seeds for curve in section.curves)
        self.bd_rates, self.ablations = (
            [table for metric in section.metrics if (table := build(section, metric)).rows]
            for build in (tables.bd_rates, tables.ablation)
        )
        self.complexity = tables.complexity(section)
        costs = (charts.trade_off(section, key) for key in ("decoding_time", "kmacs_decoder"))
        self.trade_offs = [chart for chart in costs if chart.series]
        self.origins, self.points = tables.origins(section), tables.points(section)
        #: Each curve, by the path of the file with its points.
        self.by_file: dict[str, Result] = {}
        for number, curve in enumerate(section.curves, 1):
            path = f"figures/{prefix}-curve-{slug(curve.name)[:60] or number}"
            if f"{path}.csv" in self.by_file:
                path += f"-{number}"
            self.by_file[f"{path}.csv"] = curve

    def file(self, item: Chart | Table, ending: str) -> str:
        """Return the path of a chart's or table's file, relative to the report's folder."""
        folder = "figures" if isinstance(item, Chart) else "tables"
        return f"{folder}/{self.prefix}-{slug(item.name)[:80]}{ending}"

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the path and the content of each figure's, curve's and table's file."""
        for chart in (*self.curves, *self.frames, *self.trade_offs):
            yield self.file(chart, ".pdf"), pdf(chart)
        for path, curve in self.by_file.items():
            yield path, _bytes(curve_points(curve))
        others = [t for t in (self.complexity, self.origins, self.points, self.clips) if t.rows]
        for table in (*self.bd_rates, *self.ablations, *others):
            for ending, (_, write) in FORMATS.items():
                yield self.file(table, ending), _bytes(write(table))


def _page(parts: Sequence[Part]) -> str:
    """Render the page as one self-contained HTML file, with Plotly included."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        parts=parts, plotly=get_plotlyjs(), figure=plotly_json, formats=FORMATS, zip=zip
    )


def _listed(names: Names) -> list[str | Path]:
    return [names] if isinstance(names, str | Path) else list(names)


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
