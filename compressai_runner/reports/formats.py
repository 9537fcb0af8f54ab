"""Writes a table as LaTeX, Markdown or CSV, escaping names so that they stay plain text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable

from compressai_runner.reports.tables import Cell, Column, Table

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[*"},  # at a row's start, `\\` would take them as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # pdfLaTeX takes Latin letters with accents, but no Greek, and `λ=0.013` is a usual name.
    **{
        char: f"$\\{unicodedata.name(char).split()[-1].lower().replace('lamda', 'lambda')}$"
        for char in map(chr, range(0x3B1, 0x3CA))
        if "OMICRON" not in unicodedata.name(char)
    },
}


def latex(table: Table) -> str:
    """Return a booktabs `tabular`, to `\\input` inside the paper's own `table` and caption."""

    def text(words: str) -> str:
        return _one_line(words).translate(str.maketrans(_LATEX))

    def cell(column: Column, value: Cell) -> str:
        if value is None:
            return "--"
        shown = column.show(value)
        return re.sub(r"[-+]?[\d.]+", r"$\g<0>$", shown) if column.spec else text(shown)

    def row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    sides = "".join("r" if column.spec else "l" for column in table.columns)
    return _lines(
        *(f"% {text(line)}" for line in (table.title, *table.notes)),
        r"% Needs \usepackage{booktabs}",
        rf"\begin{{tabular}}{{{sides}}}",
        r"\toprule",
        row(text(column.title) for column in table.columns),
        r"\midrule",
        *(row(map(cell, table.columns, cells)) for cells in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    )


def markdown(table: Table) -> str:
    """Return the table as Markdown, followed by its notes."""

    def text(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", _one_line(words))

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
    ranges = [any(isinstance(c, tuple) for c in cells) for cells in zip(*table.rows, strict=True)]
    titles: list[Cell] = []
    for column, is_range in zip(table.columns, ranges, strict=True):
        titles += [column.title + end for end in ([", from", ", to"] if is_range else [""])]
    lines = [titles]
    for cells in table.rows:
        lines.append([])
        for cell, is_range in zip(cells, ranges, strict=True):
            lines[-1] += cell if isinstance(cell, tuple) else [cell] * (1 + is_range)
    file = io.StringIO()
    csv.writer(file).writerows(map(_no_formula, line) for line in lines)
    return file.getvalue()


def _no_formula(cell: Cell) -> Cell:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs else cell


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"


FORMATS: dict[str, Callable[[Table], str]] = {"tex": latex, "md": markdown, "csv": comma_separated}
