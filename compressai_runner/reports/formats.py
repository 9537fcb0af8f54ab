"""Writes a table in each format, and a curve as CSV. Names are escaped, so that they stay text."""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterable

from compressai_runner.curves.of_runs.seeds import band
from compressai_runner.curves.result.result import Result
from compressai_runner.reports.latex import latex
from compressai_runner.reports.latex_text import one_line
from compressai_runner.reports.tables import Cell, Column, Table


def markdown(table: Table) -> str:
    """Return the table as Markdown, followed by its notes."""

    def text(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", one_line(words))

    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    return _lines(
        row(column.title for column in table.columns),
        row("---:" if column.spec else "---" for column in table.columns),
        *(row(map(Column.show, table.columns, cells)) for cells in table.rows),
        *(f"\n{text(note)}" for note in table.notes),
    )


def comma_separated(table: Table) -> str:
    """Return the table as CSV, with numbers unrounded and each range as two columns."""
    titles: list[Cell] = []
    lines: list[list[Cell]] = [[] for _ in table.rows]
    for column, *cells in zip(table.columns, *table.rows, strict=True):
        is_range = any(isinstance(cell, tuple) for cell in cells)
        titles += [f"{column.title}, from", f"{column.title}, to"] if is_range else [column.title]
        for line, cell in zip(lines, cells, strict=True):
            line += (cell or (None, None)) if is_range else [cell]
    if table.remarks:  # in a column, since a line of its own would be read as a row
        titles, lines = [*titles, "Remarks"], [[*line, " ".join(table.remarks)] for line in lines]
    file = io.StringIO()
    csv.writer(file).writerows(map(_no_formula, line) for line in (titles, *lines))
    return file.getvalue()


def curve_points(curve: Result) -> str:
    """Return a curve's points as CSV with plain headings, as pgfplots reads it.

    A curve of several seeds also has the edges of its band.
    """
    keys = [*filter(curve.has, ("bpp", "bitrate")), *curve.metrics]
    columns = {key: [point.means.get(key, "nan") for point in curve.by_rate] for key in keys}
    for metric in curve.metrics:
        if edges := band(curve, metric, curve.rate_key):
            _, lows, highs = map(list, zip(*edges, strict=True))
            columns |= {f"band-low-{metric}": lows, f"band-high-{metric}": highs}
    rows = [columns, *zip(*columns.values(), strict=True)]
    return _lines(*(",".join(map(str, row)) for row in rows))


def _no_formula(cell: Cell) -> Cell:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs else cell


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"


#: By the ending of a table's file: what the page calls it, and its writer.
FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    "-compact.tex": ("LaTeX, one column", functools.partial(latex, compact=True)),
    ".tex": ("LaTeX, full width", latex),
    ".md": ("Markdown", markdown),
    ".csv": ("CSV", comma_separated),
}
