"""Splits a CSV, TSV, plain text or Excel file into a grid of cells, and reads its tables."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

from compressai_runner.curves.read.grids import Cells, GridReader
from compressai_runner.curves.read.numbers import is_blank, is_number
from compressai_runner.curves.read.sheets import MAX_COLUMNS, MAX_POINTS, Sheet, cell_at
from compressai_runner.support.errors import InputError, describe

MAX_ROWS = 2 * MAX_POINTS
MAX_CELLS = 500_000

_COMMENT = re.compile(r"\s*(#|%|//)+")
_MULTIROW = re.compile(r"\\multirow\{\d+\}\{[^{}]*\}\{([^{}]*)\}")
# Without a delimiter: words that single spaces join, single words, or a program's lists.
_WORDS = (
    re.compile(r"\S+(?: \S+)*"),
    re.compile(r"\S+(?: +[(\[][^)\]]{0,20}[)\]])?"),
    re.compile(r"[^\s,;=:\[\]()]+"),
)


def text_sheets(text: str, reader: GridReader) -> list[Sheet]:
    """Return the tables in a text file, split by whichever delimiter gives the most numbers."""
    path, lines = reader.path, text.splitlines()
    _check_size(path, len(lines), len(text) // 8)
    comments = {n: line[m.end() :] for n, line in enumerate(lines) if (m := _COMMENT.match(line))}
    lines = [comments.get(n, line) for n, line in enumerate(lines)]
    try:
        splits = [_split(lines, mark) for mark in "\t;|&,"]
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}.") from None
    spaced = [[pattern.findall(line) for line in lines] for pattern in _WORDS]
    plain = [n for n in range(len(lines)) if n not in comments]
    rows = max(splits + spaced, key=lambda rows: _fit([rows[n] for n in plain], reader))
    # A comment counts only as a title or, where there is no other, as the header.
    has_header = any(reader.is_header(rows[n]) for n in plain)
    widths = {len(rows[n]) for n in plain if any(map(is_number, rows[n]))}
    for n, comment in comments.items():
        if has_header or len(rows[n]) not in widths or not reader.is_header(rows[n]):
            is_point = sum(map(is_number, rows[n])) > 1  # which somebody has commented out
            rows[n] = [] if is_point else [f"# {comment}"]
    if any(rows is each for each in spaced):
        _check_complete(rows, reader)
    return list(reader.sheets(rows))


def workbook_sheets(content: bytes, reader: GridReader) -> list[Sheet]:
    """Return the tables on all of an Excel file's sheets. A formula gives its saved value."""
    import openpyxl

    path, grids = reader.path, dict[str, list[Cells]]()
    try:
        with zipfile.ZipFile(file := io.BytesIO(content)) as archive:
            size = sum(each.file_size for each in archive.infolist() if ".xml" in each.filename)
        _check_size(path, 0, size // 100)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it does not know
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs state them wrongly
                rows = itertools.islice(sheet.iter_rows(values_only=True), MAX_ROWS + 1)
                grids[sheet.title] = [row[: MAX_COLUMNS + 1] for row in rows]
                _check_size(path, len(grids[sheet.title]), sum(map(len, grids[sheet.title])))
    except InputError:
        raise
    except Exception as error:  # a damaged archive or XML part raises many kinds
        raise InputError(f"{path} is not an .xlsx workbook ({describe(error)}).") from None
    # Beside a sheet with a curve, others hold notes and sums.
    headed = {t: g for t, g in grids.items() if any(map(reader.is_header, g))}
    chosen = headed or {t: g for t, g in grids.items() if _digits(g)}
    by_tab = len(chosen) > 1
    return [sheet for tab, grid in chosen.items() for sheet in reader.sheets(grid, tab, by_tab)]


def _check_size(path: Path, rows: int, cells: int) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS:
        raise InputError(
            f"{path} is too large for a table of curves, which has up to {MAX_ROWS:,} rows and "
            f"about {MAX_CELLS:,} cells. Save the curves by themselves."
        )


def _check_complete(rows: Sequence[Cells], reader: GridReader) -> None:
    """Refuse a short row among columns that only spaces divide, since its cells would shift."""
    width = 0
    for line, row in enumerate(rows, 1):
        if reader.is_header(row):
            width = 0 if reader.listed(has_header=True) else len(row)
        elif len(row) < width and sum(map(is_number, row)) > 1:
            raise InputError(
                f"{reader.path}, line {line}: it has {len(row)} cells under {width} headings, and "
                "spaces do not show which is empty. Fill each cell, or put commas between them."
            )


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return each line's cells. A row with a line end in a quoted cell counts as its first line."""
    if delimiter == "&":  # rows of LaTeX
        lines = [_MULTIROW.sub(r"\1", line.partition("\\\\")[0]).strip() for line in lines]
    reader = csv.reader((f"{line} " for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    for row in reader:
        rows += [row] + [[]] * (reader.line_num - len(rows) - 1)
    return rows


def _fit(rows: Sequence[Cells], reader: GridReader) -> tuple[int, int]:
    """Score a way to split lines: by the numbers that stand under measures, or else by all."""
    header: Cells = []
    aligned = []
    for row in rows:
        if reader.is_header(row):
            header = row
            measured = reader.measure_places(header)
        elif header and all(map(is_blank, row[len(header) :])):
            aligned.append([cell_at(row, place) for place in measured])
    return (digits, 0) if (digits := _digits(aligned)) else (0, _digits(rows))


def _digits(rows: Sequence[Cells]) -> int:
    """Count the characters of the numbers in those rows that have several."""
    numbers = ([str(cell).strip() for cell in row if is_number(cell)] for row in rows)
    return sum(len("".join(found)) for found in numbers if len(found) > 1)
