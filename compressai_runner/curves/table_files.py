"""Finds the tables of figures in a CSV, TSV, plain text or Excel file."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import charset_normalizer

from compressai_runner.curves.headings import Columns, heading_of, measures_named_in
from compressai_runner.curves.numbers import is_blank, is_number, number
from compressai_runner.curves.sheets import MAX_COLUMNS, MAX_POINTS, Column, Sheet
from compressai_runner.support.errors import InputError, describe

MAX_ROWS = 2 * MAX_POINTS
MAX_CELLS = 500_000

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_COMMENT = re.compile(r"\s*(#|%|//)+")
_SUMMARY = re.compile(r"(mean|average|avg|total|sum|min|max|std|bd.?rate)\W*", re.IGNORECASE)
# Without a delimiter: words that single spaces join, single words, or a program's lists.
_WORDS = (
    re.compile(r"\S+(?: \S+)*"),
    re.compile(r"\S+(?: +[(\[][^)\]]{0,20}[)\]])?"),
    re.compile(r"[^\s,;=:\[\]()]+"),
)

Cells = Sequence[Any]


@dataclass
class _Block:
    """A header, with the text above it and the numbered rows below it."""

    header: list[str]
    above: list[Cells]
    rows: dict[int, Cells] = field(default_factory=dict)


def text_sheets(content: bytes, path: Path, columns: Columns) -> list[Sheet]:
    """Return the tables in a text file, split by whichever delimiter gives the most numbers."""
    _check_size(path, 0, len(content) // 8)
    decoded = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=1).best()
    lines = str(decoded or "").splitlines()
    _check_size(path, len(lines), 0)
    comments = {n: line[m.end() :] for n, line in enumerate(lines) if (m := _COMMENT.match(line))}
    lines = [comments.get(n, line) for n, line in enumerate(lines)]
    try:
        splits = [_split(lines, mark) for mark in "\t;|&,"]
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}.") from None
    splits += [[pattern.findall(line) for line in lines] for pattern in _WORDS]
    plain = [n for n in range(len(lines)) if n not in comments]
    rows = max(splits, key=lambda rows: _fit([rows[n] for n in plain], path, columns))
    # A comment counts only as a title or, where there is no other, as the header.
    has_header = any(_is_header(rows[n], path, columns) for n in plain)
    widths = {len(rows[n]) for n in plain if any(map(is_number, rows[n]))}
    for n, text in comments.items():
        if has_header or len(rows[n]) not in widths or not _is_header(rows[n], path, columns):
            rows[n] = [f"# {text}"] * (not any(map(is_number, rows[n])))
    return list(_sheets(rows, path, columns))


def workbook_sheets(content: bytes, path: Path, columns: Columns) -> list[Sheet]:
    """Return the tables on all of an Excel file's sheets. A formula gives its saved value."""
    import openpyxl

    grids: dict[str, list[Cells]] = {}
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
    headed = {t: g for t, g in grids.items() if any(_is_header(r, path, columns) for r in g)}
    chosen = headed or {t: g for t, g in grids.items() if _digits(g)}
    return [
        sheet
        for title, grid in chosen.items()
        for sheet in _sheets(grid, path, columns, title, len(chosen) > 1)
    ]


def _check_size(path: Path, rows: int, cells: int) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS:
        raise InputError(
            f"{path} is too large for a table of curves, which has up to {MAX_ROWS:,} rows and "
            f"about {MAX_CELLS:,} cells. Save the curves by themselves."
        )


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    """Return each line's cells. A row with a line end in a quoted cell counts as its first line."""
    if delimiter == "&":  # rows of LaTeX
        lines = [line.strip().removesuffix("\\\\") for line in lines]
    reader = csv.reader((f"{line} " for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[str]] = []
    for row in reader:
        rows += [row] + [[]] * (reader.line_num - len(rows) - 1)
    return rows


def _fit(rows: Sequence[Cells], path: Path, columns: Columns) -> tuple[int, int]:
    """Score a way to split lines: by the numbers that stand under measures, or else by all."""
    header: list[str] = []
    aligned = []
    for row in rows:
        if _is_header(row, path, columns):
            header = _texts(row)
            measured = _measured(header, path, columns)
        elif header and all(map(is_blank, row[len(header) :])):
            aligned.append([_at(row, place) for place in measured])
    return (digits, 0) if (digits := _digits(aligned)) else (0, _digits(rows))


def _measured(header: list[str], path: Path, columns: Columns) -> list[int]:
    """Return the places of the rates and qualities in a header, or else all of its places."""
    names = [columns.renamed(path, text, count=False) for text in header]
    found = [place for place, name in enumerate(names) if heading_of(name).is_measure]
    return found if len(found) > 1 else list(range(len(header)))


def _digits(rows: Sequence[Cells]) -> int:
    """Count the characters of the numbers in those rows that have several."""
    numbers = ([str(cell).strip() for cell in row if is_number(cell)] for row in rows)
    return sum(len("".join(found)) for found in numbers if len(found) > 1)


def _texts(row: Cells) -> list[str]:
    return ["" if cell is None else " ".join(str(cell).split()) for cell in row]


def _is_header(row: Cells, path: Path, columns: Columns) -> bool:
    texts = [text for text in _texts(row) if text]
    kinds = [heading_of(columns.renamed(path, text, count=False)).kind for text in texts]
    return "rate" in kinds and len(texts) > 1 and not any(map(is_number, texts))


def _sheets(
    grid: Sequence[Cells], path: Path, columns: Columns, tab: str = "", by_tab: bool = False
) -> Iterator[Sheet]:
    rows = {n: row for n, row in enumerate(grid, 1) if not all(map(is_blank, row))}
    rows = _upright(rows, path, columns)
    has_header = any(_is_header(row, path, columns) for row in rows.values())
    if (listed := columns.listed(path, has_header)) or not has_header:
        rows = _with_header(rows, listed, path, columns)
    blocks = _blocks(rows, path, columns, listed)
    titles = [[" ".join(_texts(row)).strip("# ") for row in block.above] for block in blocks]
    for count, (block, above) in enumerate(zip(blocks, titles, strict=True), 1):
        name = (above or [f"curve {count}"])[-1] if len(blocks) > 1 else ""
        # What stands above the first table is about them all, unless it is that table's name.
        about = [tab, *above, *(titles[0][:-1] if count > 1 else ())]
        over = _texts(block.above[-1] if block.above else ()) + [""] * len(block.header)
        found = [
            Column(
                columns.renamed(path, text), [_at(row, n) for row in block.rows.values()], over[n]
            )
            for n, text in enumerate(block.header)
        ]
        name = " ".join(filter(None, [tab * by_tab, name]))
        yield Sheet(found, name, "\n".join(about), list(block.rows))


def _at(row: Cells, place: int) -> Any:
    return row[place] if place < len(row) else None


def _upright(rows: dict[int, Cells], path: Path, columns: Columns) -> dict[int, Cells]:
    """Turn a table that has a row for each measure into one that has a column for each."""
    lines = [n for n, row in rows.items() if any(map(is_number, row))]
    if not (lines and _is_header([rows[n][0] for n in lines], path, columns)):
        return rows
    turned = itertools.zip_longest(*(rows[n] for n in lines))
    titles = {-n: row for n, row in rows.items() if n < lines[0]}
    return titles | dict(enumerate(turned))


def _with_header(
    rows: dict[int, Cells], listed: list[str], path: Path, columns: Columns
) -> dict[int, Cells]:
    """Put a header above the first numbers: the user's, or the measures that the text names."""
    lines = [n for n, row in rows.items() if sum(map(is_number, row)) > 1]
    if not lines:
        raise InputError(f"{path} holds no curve: no line of it has a rate and a quality.")
    first = _texts(rows[lines[0]])
    while not first[-1]:
        first.pop()
    above = {n: row for n, row in rows.items() if n < lines[0]}
    header = listed or measures_named_in(" ".join(" ".join(_texts(r)) for r in above.values()))
    if len(header) != len(first) or not (listed or _are_plausible(header, first)):
        example = ",".join(["-"] * (len(first) - 2) + ["bpp", "psnr"])
        fault = f"--columns names {len(listed)}" if listed else "it does not say what they hold"
        raise InputError(
            f"{path}, line {lines[0]}: it has {len(first)} columns, and {fault}. Name them all in "
            f"their order, as in --columns={example}."
        )
    above = {n: row for n, row in above.items() if not _is_header(row, path, columns)}
    return above | {0: header} | {n: row for n, row in rows.items() if n >= lines[0]}


def _are_plausible(header: list[str], cells: list[str]) -> bool:
    """Return whether the values fit the measures. `PSNR against bpp` names them the other way."""
    limits = {"bpp": (0, 12), "psnr": (12, 100)}
    values = [number(cell, ".") or number(cell, ",") or 0 for cell in cells]
    kinds = [heading_of(text).name.partition("-")[0] for text in header]
    known = [(limits[k], v) for k, v in zip(kinds, values, strict=True) if k in limits]
    return len(known) == len(values) and all(low < value < high for (low, high), value in known)


def _blocks(rows: dict[int, Cells], path: Path, columns: Columns, own: list[str]) -> list[_Block]:
    """Split the rows into tables. A header or a line of text between numbers starts a new one."""
    blocks: list[_Block] = []
    header: list[str] = []
    measured: list[int] = []
    above: list[Cells] = []
    for line, row in rows.items():
        if row is own or _is_header(row, path, columns):
            header = own or _texts(row)
            measured = _measured(header, path, columns)
            blocks.append(_Block(header, above))
            above = []
        elif not any(is_number(_at(row, n)) for n in measured):
            if header and any(len(re.findall(r"\d[.,]\d", str(cell))) > 1 for cell in row):
                raise InputError(f"{path}, line {line}: its columns are not split like the others.")
            above.append(row)
        elif not _SUMMARY.fullmatch(_texts(row)[0]):
            if any(map(is_number, row[len(header) :])):
                raise InputError(
                    f"{path}, line {line}: it has more numbers than headings. With decimal "
                    "commas, put `;` between the columns."
                )
            if not blocks[-1].rows:
                blocks[-1].above += above
            elif above:
                blocks.append(_Block(header, above))
            blocks[-1].rows[line], above = row, []
    return _rejoined([block for block in blocks if block.rows], path)


def _rejoined(blocks: list[_Block], path: Path) -> list[_Block]:
    """Join tables that go on with one curve, after a comment or a repeated header."""
    if not blocks:
        raise InputError(f"{path} holds no curve: it has no numbers under its headings.")
    found = blocks[:1]
    for block in blocks[1:]:
        last = found[-1]
        remarks = all(str(row[0]).startswith("#") for row in block.above)
        if remarks and block.header == last.header and _go_on(last, block):
            last.rows |= block.rows
        else:
            found.append(block)
    return found


def _go_on(first: _Block, second: _Block) -> bool:
    """Return whether the rates of the second table go on in the direction of the first's."""
    place = next((n for n, text in enumerate(first.header) if heading_of(text).kind == "rate"), 0)
    cells = [*list(first.rows.values())[-2:], *list(second.rows.values())[:2]]
    rates = [number(_at(row, place), ".") or number(_at(row, place), ",") or 0 for row in cells]
    return rates in (sorted(rates), sorted(rates, reverse=True))
