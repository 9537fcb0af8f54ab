"""Finds the tables in a grid of cells: their headers, their titles and their rows of figures."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compressai_runner.curves.headings import Columns, heading_of, measures_named_in
from compressai_runner.curves.image_sets import claimed_in
from compressai_runner.curves.numbers import is_blank, is_number, number
from compressai_runner.curves.sheets import Column, Sheet, cell_at
from compressai_runner.curves.stacked import filled
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError

_SUMMARY = re.compile(r"(mean|average|avg|total|sum|min|max|std|bd.?rate)\W*", re.IGNORECASE)

Cells = Sequence[Any]


@dataclass
class _Block:
    """A header, with the text above it and the numbered rows below it."""

    header: list[str]
    above: list[Cells]
    rows: dict[int, Cells] = field(default_factory=dict)


def texts_of(row: Cells) -> list[str]:
    """Return a row's cells as text, with single spaces."""
    return ["" if cell is None else " ".join(str(cell).split()) for cell in row]


def is_header(row: Cells, path: Path, columns: Columns) -> bool:
    """Return whether a row is of headings, one of them a rate's."""
    texts = [text for text in texts_of(row) if text]
    kinds = [heading_of(columns.renamed(path, text, count=False)).kind for text in texts]
    return "rate" in kinds and len(texts) > 1 and not any(map(is_number, texts))


def sheets_in(
    grid: Sequence[Cells], path: Path, columns: Columns, tab: str = "", by_tab: bool = False
) -> Iterator[Sheet]:
    """Yield the tables in a grid. `tab` is its worksheet's title, which names them if `by_tab`."""
    rows = {n: row for n, row in enumerate(grid, 1) if not all(map(is_blank, row))}
    rows = _with_headers_joined(_upright(rows, path, columns), path, columns)
    has_header = any(is_header(row, path, columns) for row in rows.values())
    if (listed := columns.listed(path, has_header)) or not has_header:
        rows = _with_header(rows, listed, path, columns)
    blocks = _blocks(rows, path, columns, listed)
    about = ""
    for count, block in enumerate(blocks, 1):
        _drop_summaries(block, path, columns)
        above = [" ".join(texts_of(row)).strip("# ") for row in block.above]
        name = (above or [f"curve {count}"])[-1] if len(blocks) > 1 else ""
        # A title holds for the tables below it, until one has more than a curve's name above it.
        if len(above) > 1 or claimed_in(" ".join(above), "title"):
            about = "\n".join(above)
        over = texts_of(block.above[-1] if block.above else ()) + [""] * len(block.header)
        found = [
            Column(
                columns.renamed(path, text),
                [cell_at(row, n) for row in block.rows.values()],
                over[n],
            )
            for n, text in enumerate(block.header)
        ]
        name = " ".join(filter(None, [tab * by_tab, name]))
        yield Sheet(found, name, f"{tab}\n{about}", list(block.rows), is_by_row=True)


def _value(cell: Any) -> float:
    return number(cell, ".") or number(cell, ",") or 0


def _rate_place(header: list[str]) -> int:
    return next((n for n, text in enumerate(header) if heading_of(text).kind == "rate"), 0)


def _upright(rows: dict[int, Cells], path: Path, columns: Columns) -> dict[int, Cells]:
    """Turn a table that has a row for each measure into one that has a column for each."""
    lines = [n for n, row in rows.items() if any(map(is_number, row))]
    if not (lines and is_header([rows[n][0] for n in lines], path, columns)):
        return rows
    turned = itertools.zip_longest(*(rows[n] for n in lines))
    titles = {-n: row for n, row in rows.items() if n < lines[0]}
    return titles | dict(enumerate(turned))


def _with_headers_joined(rows: dict[int, Cells], path: Path, columns: Columns) -> dict[int, Cells]:
    """Join each header of two rows into one, as with `PSNR` above `Y`, `U` and `V`."""
    rows = dict(rows)
    for high, low in itertools.pairwise(list(rows)):
        if any(map(is_number, (*rows[high], *rows[low]))):
            continue
        joined = _joined(texts_of(rows[high]), texts_of(rows[low]))
        if is_header(joined, path, columns):
            rows[low] = joined
            del rows[high]
    return rows


def _joined(upper: list[str], lower: list[str]) -> list[str]:
    """Return the headings that two rows make together, or none if one does not refine the other."""
    pairs = list(itertools.zip_longest(upper, lower, fillvalue=""))
    overs = filled([high for high, _ in pairs])
    # A rate that spans several columns has a curve's name under each.
    has_names = any(
        low and not high and heading_of(over).kind == "rate"
        for high, low, over in zip(upper, lower, overs, strict=False)
    )
    found, is_refined = [], False
    for (high, low), over in zip(pairs, overs, strict=True):
        both = heading_of(f"{over} {low}")
        if over and not is_blank(low) and both.is_measure and (has_names or not both.label):
            found.append(both.text)
            is_refined = True
        elif high and not is_blank(low) and both.is_measure:
            return []
        else:
            found.append(high or low)
    return found * is_refined


def _with_header(
    rows: dict[int, Cells], listed: list[str], path: Path, columns: Columns
) -> dict[int, Cells]:
    """Put a header above the first numbers: the user's, or the measures that the text names."""
    lines = [n for n, row in rows.items() if sum(map(is_number, row)) > 1]
    if not lines:
        raise InputError(f"{path} holds no curve: no line of it has a rate and a quality.")
    first = texts_of(rows[lines[0]])
    while not first[-1]:
        first.pop()
    above = {n: row for n, row in rows.items() if n < lines[0]}
    header = listed or measures_named_in(" ".join(" ".join(texts_of(r)) for r in above.values()))
    if len(header) != len(first) or not (listed or _are_plausible(header, first)):
        example = ",".join(["-"] * (len(first) - 2) + ["bpp", "psnr"])
        fault = f"--columns names {len(listed)}" if listed else "it does not say what they hold"
        raise InputError(
            f"{path}, line {lines[0]}: it has {len(first)} columns, and {fault}. Name them all in "
            f"their order, as in --columns={example}."
        )
    above = {n: row for n, row in above.items() if not is_header(row, path, columns)}
    return above | {0: header} | {n: row for n, row in rows.items() if n >= lines[0]}


def _are_plausible(header: list[str], cells: list[str]) -> bool:
    """Return whether the values fit the measures. `PSNR against bpp` names them the other way."""
    limits = {"bpp": (0, 12), "psnr": (12, 100)}
    values = [*map(_value, cells)]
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
        if row is own or is_header(row, path, columns):
            header = own or texts_of(row)
            measured = measure_places(header, path, columns)
            blocks.append(_Block(header, above))
            above = []
        elif not _has_figures([cell_at(row, n) for n in measured]):
            if header and any(len(re.findall(r"\d[.,]\d", str(cell))) > 1 for cell in row):
                raise InputError(f"{path}, line {line}: its columns are not split like the others.")
            above.append(row)
        else:
            if any(map(is_number, row[len(header) :])):
                raise InputError(
                    f"{path}, line {line}: it has more numbers than headings. With decimal "
                    "commas, put `;` between the columns. If a heading is missing, name all "
                    f"columns, as in --columns '{path}:-,bpp,psnr'."
                )
            if not blocks[-1].rows:
                blocks[-1].above += above
            elif above:
                blocks.append(_Block(header, above))
            blocks[-1].rows[line], above = row, []
    return _rejoined([block for block in blocks if block.rows], path)


def _has_figures(cells: Cells) -> bool:
    """Return whether these cells are figures and no title, even if they cannot be read."""
    return (
        any(map(is_number, cells)) or sum(bool(re.search(r"\d[.,]\d", str(c))) for c in cells) > 1
    )


def _drop_summaries(block: _Block, path: Path, columns: Columns) -> None:
    """Remove the rows that sum up those above them, and say so.

    A word such as `mean` counts only once and at the end, since a variant may be called so too.
    """
    words = {
        line: next((text.lower() for text in texts_of(row) if _SUMMARY.fullmatch(text)), "")
        for line, row in block.rows.items()
    }
    counts, lines = Counter(words.values()), list(block.rows)
    found = set(itertools.takewhile(lambda n: words[n] and counts[words[n]] == 1, lines[:1:-1]))
    found |= {line for line in lines if words[line].startswith("bd")}
    header = [columns.renamed(path, text, count=False) for text in block.header]
    rate = _rate_place(header)
    quality = next((n for n, h in enumerate(header) if heading_of(h).kind == "quality"), rate)
    run: list[tuple[float, float]] = []  # the points since the rate last changed its direction
    for line, row in block.rows.items():
        point = _value(cell_at(row, rate)), _value(cell_at(row, quality))
        if len(run) > 1 and (point[0] - run[-1][0]) * (run[1][0] - run[0][0]) <= 0:
            is_mean, run = _is_mean_of(point, run), []
            if is_mean:
                found.add(line)
                continue
        run.append(point)
    for line in sorted(found):
        warn(f"{path}, line {line}: it is taken for a summary of the rows above, and passed over")
        del block.rows[line]


def _is_mean_of(point: tuple[float, float], run: list[tuple[float, float]]) -> bool:
    rates, qualities = zip(*run, strict=True)
    return (
        len(run) > 2
        and max(rates) > 1.5 * min(rates)  # unlike the seeds of one point
        and math.isclose(point[0], statistics.fmean(rates), rel_tol=0.015)
        and math.isclose(point[1], statistics.fmean(qualities), rel_tol=0.002)
    )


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
            if block.above:
                warn(f"{path}, line {min(block.rows)}: it is taken to go on with the curve above")
        else:
            found.append(block)
    return found


def _go_on(first: _Block, second: _Block) -> bool:
    """Return whether the rates of the second table go on in the direction of the first's."""
    cells = [*list(first.rows.values())[-2:], *list(second.rows.values())[:2]]
    rates = [_value(cell_at(row, _rate_place(first.header))) for row in cells]
    return rates in (sorted(rates), sorted(rates, reverse=True))


def measure_places(header: list[str], path: Path, columns: Columns) -> list[int]:
    """Return the places of the rates and qualities in a header, or else all of its places."""
    names = [columns.renamed(path, text, count=False) for text in header]
    found = [place for place, name in enumerate(names) if heading_of(name).is_measure]
    return found if len(found) > 1 else list(range(len(header)))
