"""One call from results to a folder with a page, PDF figures and tables."""

from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from compressai_runner.curves.bdrate import checked_method
from compressai_runner.reports import charts, tables
from compressai_runner.reports.folder import earlier_files, write_folder
from compressai_runner.reports.formats import FORMATS
from compressai_runner.reports.gallery import Gallery, build_gallery
from compressai_runner.reports.paper import pdf
from compressai_runner.reports.sections import Section, build_sections
from compressai_runner.reports.tables import Table
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import slug, typed_path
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
) -> Path:
    """Write a report into the folder `out`, and return the path of its page.

    Without an anchor, the first curve on each set of images serves as one. For crops, a run's
    own model class is imported only with `run_code`.
    """
    out = typed_path(out)
    earlier_files(out)  # refused before the work, not after
    if not results:
        raise InputError("name at least one result file or run.")
    sections = build_sections(_listed(results), _listed(anchor or []), checked_method(method))
    parts: list[Part] = []
    for section in sections:
        prefix = slug(section.images.standard or section.images.title) or "images"
        while prefix in (part.prefix for part in parts):
            prefix += f"-{len(parts) + 1}"
        parts.append(Part(section, prefix, build_gallery(section, crops, run_code)))
        for note in (*section.notes, *parts[-1].gallery.warnings[:1]):
            warn(note)
    files = {name: content for part in parts for name, content in part.files()}
    write_folder(out, files | {"index.html": _bytes(_page(parts))})
    return out / "index.html"


class Part:
    """What the report shows of one set of images."""

    def __init__(self, section: Section, prefix: str, gallery: Gallery) -> None:
        self.prefix = prefix
        self.title, self.counted = section.images.title, section.images.counted
        self.noun, self.notes = section.images.noun, section.notes
        self.frames, self.clips = charts.by_frame(section), tables.clips(section)
        self.curves = [charts.curves(section, metric) for metric in section.metrics]
        found = (tables.bd_rates(section, metric) for metric in section.metrics)
        self.bd_rates = [table for table in found if table.rows]
        self.complexity = tables.complexity(section)
        costs = (charts.trade_off(section, key) for key in ("decoding_time", "kmacs_decoder"))
        self.trade_offs = [chart for chart in costs if chart.series]
        self.origins, self.points = tables.origins(section), tables.points(section)
        self.gallery = gallery

    def file(self, item: Chart | Table, suffix: str) -> str:
        folder = "figures" if isinstance(item, Chart) else "tables"
        return f"{folder}/{self.prefix}-{slug(item.name)}.{suffix}"

    def files(self) -> Iterator[tuple[str, bytes]]:
        for chart in (*self.curves, *self.frames, *self.trade_offs):
            yield self.file(chart, "pdf"), pdf(chart)
        for table in (*self.bd_rates, self.complexity, self.origins, self.points, self.clips):
            for suffix, write in FORMATS.items() if table.rows else ():
                yield self.file(table, suffix), _bytes(write(table))


def _page(parts: Sequence[Part]) -> str:
    """Render the one page, which holds all that it needs, Plotly included."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        parts=parts, plotly=get_plotlyjs(), figure=plotly_json, zip=zip
    )


def _listed(names: Names) -> list[str | Path]:
    return [names] if isinstance(names, str | Path) else list(names)


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
