"""One call from results to a folder with a page, PDF figures and tables."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from compressai_runner.curves.bdrate import checked_method
from compressai_runner.reports import charts, tables
from compressai_runner.reports.charts import Chart
from compressai_runner.reports.folder import earlier_files, write_folder
from compressai_runner.reports.formats import FORMATS
from compressai_runner.reports.gallery import Gallery, build_gallery
from compressai_runner.reports.page import page
from compressai_runner.reports.paper import pdf
from compressai_runner.reports.sections import Section, build_sections
from compressai_runner.reports.tables import Table
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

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
        slug = _slug(section.images.standard or section.images.title)
        while slug in (part.slug for part in parts):
            slug += f"-{len(parts) + 1}"
        parts.append(Part(section, slug, build_gallery(section, crops, run_code)))
        curable = [note for note in parts[-1].gallery.notes if "--run-code" in note]
        for note in (*section.notes, *curable[:1]):
            warn(note)
    files = {name: content for part in parts for name, content in part.files()}
    write_folder(out, files | {"index.html": _bytes(page(parts))})
    return out / "index.html"


class Part:
    """What the report shows of one set of images."""

    def __init__(self, section: Section, slug: str, gallery: Gallery) -> None:
        self.slug = slug
        self.title, self.counted = section.images.title, section.images.counted
        self.noun, self.notes = section.images.noun, section.notes
        self.frames, self.clips = charts.by_frame(section), tables.clips(section)
        self.curves = [charts.rate_distortion(section, metric) for metric in section.metrics]
        found = (tables.bd_rates(section, metric) for metric in section.metrics)
        self.bd_rates = [table for table in found if table.rows]
        self.complexity = tables.complexity(section)
        costs = (charts.trade_off(section, key) for key in ("decoding_time", "kmacs_decoder"))
        self.trade_offs = [chart for chart in costs if chart.series]
        self.origins, self.points = tables.origins(section), tables.points(section)
        self.gallery = gallery

    def file(self, item: Chart | Table, suffix: str) -> str:
        folder = "figures" if isinstance(item, Chart) else "tables"
        return f"{folder}/{self.slug}-{_slug(item.name)}.{suffix}"

    def files(self) -> Iterator[tuple[str, bytes]]:
        for chart in (*self.curves, *self.frames, *self.trade_offs):
            yield self.file(chart, "pdf"), pdf(chart)
        for table in (*self.bd_rates, self.complexity, self.origins, self.points, self.clips):
            for suffix, write in FORMATS.items() if table.rows else ():
                yield self.file(table, suffix), _bytes(write(table))


def _listed(names: Names) -> list[str | Path]:
    return [names] if isinstance(names, str | Path) else list(names)


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "images"


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
