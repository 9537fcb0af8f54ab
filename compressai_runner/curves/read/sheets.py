"""Turns the columns that were found in someone's file into rows of figures, or refuses them."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compressai_runner.curves.read.headings import IMAGE_NAME, SKIP, Heading, flag, words_of
from compressai_runner.curves.read.numbers import decimal_mark, is_blank, is_number, number
from compressai_runner.curves.read.stacked import Row, filled
from compressai_runner.curves.result.measures import comparable, is_quality, standard_name
from compressai_runner.support.console import listed, warn
from compressai_runner.support.errors import InputError

MAX_POINTS = 10_000
MAX_COLUMNS = 1000

_SUMMARY = re.compile(
    r"\W*(mean|average|avg|median|overall|total|sum|std\w*|sd|standard|bd.?rate)"
    r"\W*(value|dev\w*)?\W*",
    re.IGNORECASE,
)
# These are of RGB where the file gives no reason for doubt.
_COLOURLESS = ("psnr", "ms-ssim", "ms-ssim-db")
_OF_LUMA = re.compile(
    r"\b(y|yuv(-611)?) (psnr|ms ssim|channel|only)\b|\b(psnr|ssim) (\w+ ){0,4}(y|yuv)\b"
)
_MAX_MS_SSIM_DB = 60


@dataclass(frozen=True)
class Column:
    """One column's heading and cells. `curve` names its curve, where several stand side by side."""

    heading: Heading
    cells: Sequence[Any]
    curve: str = ""


@dataclass(frozen=True)
class Sheet:
    """The columns of one table or JSON object, which may hold several curves."""

    columns: list[Column]
    #: What the file calls it, if anything.
    name: str = ""
    #: The text around it, which may name the images.
    about: str = ""
    #: Each row's line in its file. JSON has none.
    lines: Sequence[int] = ()
    #: Further keys of the JSON object that it is from, such as `description`.
    facts: Mapping[str, Any] = field(default_factory=dict)

    def place(self, row: int) -> str:
        return f"line {self.lines[row]}" if self.lines else f"point {row + 1}"


def rows_in(sheet: Sheet, path: Path) -> Iterator[tuple[str, list[Row]]]:
    """Yield the name and the rows of each part of a sheet that has a rate column of its own."""
    longest = max((len(column.cells) for column in sheet.columns), default=0)
    if longest > MAX_POINTS or len(sheet.columns) > MAX_COLUMNS:
        raise InputError(f"{path} has over {MAX_POINTS:,} points or {MAX_COLUMNS:,} columns.")
    if summaries := {row for column in sheet.columns for row in _summaries(column, path)}:
        places = listed([sheet.place(row) for row in sorted(summaries)])
        warn(f"{path}, {places}: labelled as a summary of other rows, and passed over")
    columns = [
        replace(c, cells=[None if n in summaries else cell for n, cell in enumerate(c.cells)])
        for c in sheet.columns
        if c.cells and c.heading.kind != "skip"
    ]
    for name in dict.fromkeys(column.curve for column in columns if column.curve) or [""]:
        own = [column for column in columns if column.curve in ("", name)]
        about = f"{path.stem} {sheet.about} {sheet.facts.get('description', '')} {name}"
        lists = _in_their_colours(_figures(_measures(own, path), sheet, path), about, path)
        yield name, _rows(lists, own, sheet, path)


def cell_at(cells: Sequence[Any], place: int) -> Any:
    """Return a cell of a row or a column, or None beyond its end."""
    return cells[place] if place < len(cells) else None


def texts_of(cells: Sequence[Any]) -> list[str]:
    """Return cells as text, with single spaces."""
    return ["" if cell is None else " ".join(str(cell).split()) for cell in cells]


def _summaries(column: Column, path: Path) -> list[int]:
    """Return the rows with a word such as `Average` in the place of a number or an image's name.

    Among other words it may be a variant's name, so there it drops no row.
    """
    found = [n for n, cell in enumerate(column.cells) if _SUMMARY.fullmatch(str(cell))]
    if column.heading.kind == "codec":
        last = column.cells[-1] if column.cells else None
        if len(column.cells) - 1 in found and column.cells.count(last) == 1:
            raise InputError(
                f"{path}: its last row, `{last}`, may sum up the others. Remove it or, if it is a "
                "point, give it another name."
            )
        return []
    has_labels = column.heading.kind in ("image", "setting") and len(found) < len(column.cells)
    return found if found and (has_labels or any(map(is_number, column.cells))) else []


def _measures(columns: list[Column], path: Path) -> dict[str, Column]:
    """Return the column of each measure, and of each unknown name that may be a metric's."""
    rates = [column.heading for column in columns if column.heading.kind == "rate"]
    if all(heading.label for heading in rates):
        choice = flag(f"{path}:{rates[0].text if len(rates) == 1 else 'HEADING'}", "UNIT")
        raise InputError(
            f"{path} has no column that is plainly the whole rate in a known unit, among "
            f"{listed([f'`{c.heading.text}`' for c in columns])}. If one is, add {choice}, "
            "where UNIT is bpp, kbps or mbps. If not, add such a column. The names of curves side "
            "by side belong in a row above the headings."
        )
    found: dict[str, Column] = {}
    for column in columns:
        heading = column.heading
        if heading.label and heading.label in {rate.label for rate in rates}:
            continue  # it goes with another rate, as `ave_i_frame_psnr` does
        if heading.kind == "quality" and heading.label:
            heading = Heading(heading.text, "other", standard_name(heading.text))
        if heading.kind == "other":
            found.setdefault(heading.name, Column(heading, column.cells))
        elif heading.is_measure:
            name = standard_name(heading.name)
            if name in found:
                raise InputError(
                    f"{path} has two lists that mean `{name}`: `{found[name].heading.text}` and "
                    f"`{heading.text}`. Write each curve's name above its first column, or pass "
                    f"over the wrong list with {flag('HEADING', SKIP)}."
                )
            found[name] = column
    return found


def _figures(measures: dict[str, Column], sheet: Sheet, path: Path) -> dict[str, Column]:
    """Return the columns of measures with their cells as numbers, in our units."""
    mark = decimal_mark(cell for c in measures.values() if c.heading.is_measure for cell in c.cells)
    if mark is None:
        raise InputError(
            f"{path}: its commas may be decimal marks, or may group thousands. Write the numbers "
            "with a decimal point, and without grouping."
        )
    found = {}
    for name, column in measures.items():
        heading, cells = column.heading, column.cells
        values = [number(cell, mark) for cell in cells]
        odd = [n for n, value in enumerate(values) if value is None and not is_blank(cells[n])]
        if odd and heading.is_measure:
            raise InputError(
                f"{path}, {sheet.place(odd[0])}: `{heading.text}` must hold plain numbers, all "
                f"with the same decimal mark, not {cells[odd[0]]!r:.40}."
            )
        if name.startswith("ms-ssim") and max(v or 0 for v in values) > _MAX_MS_SSIM_DB:
            raise InputError(f"{path}: `{heading.text}` must be from 0 to 1, or in dB.")
        # Whole numbers under an unknown heading count something. Zeros stand for `not measured`.
        is_metric = heading.is_measure or not all(map(str.isdigit, filter(None, texts_of(cells))))
        if heading.kind == "rate" or (is_metric and any(values) and not odd):
            found[name] = Column(heading, [value and value * heading.scale for value in values])
    rate = "bpp" if "bpp" in found else "bitrate"
    for name, column in found.items():
        if len(column.cells) != len(found[rate].cells):
            counts = f"{len(found[rate].cells)} values of `{rate}`, but {len(column.cells)}"
            raise InputError(f"{path} has {counts} of `{name}`.")
    return found


def _in_their_colours(lists: dict[str, Column], about: str, path: Path) -> dict[str, Column]:
    """Take no plain PSNR or MS-SSIM for that of RGB in a file that speaks of YUV."""
    plain = {name: c.heading for name, c in lists.items() if c.heading.name in _COLOURLESS}
    if {"psnr-y", "psnr-u", "psnr-v"} <= lists.keys():
        if "psnr-rgb" in plain and _is_of_the_planes(lists):  # from which it is computed again
            lists = {name: column for name, column in lists.items() if name != "psnr-rgb"}
            del plain["psnr-rgb"]
        elif "psnr-yuv" in lists:  # as in our own tables of points
            return lists
        if "psnr-rgb" not in plain:
            return {f"{plain[n].name}-unstated" if n in plain else n: c for n, c in lists.items()}
    elif "psnr-y" in lists or not _OF_LUMA.search(f"{words_of(about)} psnr"):
        return lists
    if heading := next(iter(plain.values()), None):
        raise InputError(
            f"{path} speaks of luma or YUV, and does not say what `{heading.text}` is measured on. "
            f"Add {flag(heading.text, f'{heading.name}-SPACE')}, where SPACE is rgb, y or yuv."
        )
    return lists


def _is_of_the_planes(lists: dict[str, Column]) -> bool:
    """Return whether the plain PSNR is a weighted mean of the planes', but for its rounding."""
    planes = [lists[f"psnr-{plane}"].cells for plane in ("rgb", "y", "u", "v")]
    rows = [row for row in zip(*planes, strict=True) if None not in row]
    return any(
        all(abs((weight * y + u + v) / (weight + 2) - psnr) <= 0.1 for psnr, y, u, v in rows)
        for weight in (4, 6)
    )


def _rows(lists: dict[str, Column], columns: list[Column], sheet: Sheet, path: Path) -> list[Row]:
    """Return each row that has a figure, with its labels."""
    rate = "bpp" if "bpp" in lists else "bitrate"
    count = len(lists[rate].cells)
    labels = [_labels(c, count, bool(sheet.lines)) for c in columns if not c.heading.is_measure]
    rows = []
    for n in range(count):
        if all(c.cells[n] is None for c in lists.values() if c.heading.is_measure):
            continue
        values = {name: c.cells[n] for name, c in lists.items() if c.cells[n] is not None}
        if comparable(values).get(rate, 0) <= 0:
            raise InputError(f"{path}, {sheet.place(n)}: every `{rate}` must be a number above 0.")
        rows.append(Row.of(sheet.place(n), values, [(c.heading, c.cells[n]) for c in labels]))
    if not any(is_quality(name) for row in rows for name in row.values):
        raise InputError(
            f"{path} has no measure of quality. Add a list such as `psnr-rgb`, or say what a "
            f"column holds, as in {flag('HEADING', 'psnr-rgb')}."
        )
    return rows


def _labels(column: Column, count: int, are_merged: bool) -> Column:
    """Return a column as text. Texts that differ only in letter case get the first's spelling."""
    heading, spelt = column.heading, dict[str, str]()
    texts = texts_of([cell_at(column.cells, n) for n in range(count)])
    texts = [
        spelt.setdefault(unicodedata.normalize("NFKC", text).casefold(), text) for text in texts
    ]
    if heading.kind == "setting":  # `0.010` is `0.01`
        texts = [str(number(t, ".") or number(t, ",") or 0) if is_number(t) else t for t in texts]
    elif heading.kind != "set" and any(texts) and all(map(IMAGE_NAME.fullmatch, {*texts} - {""})):
        heading = replace(heading, kind="image")
    if are_merged and heading.kind in ("codec", "set"):
        texts = filled(texts)
    return Column(heading, texts)
