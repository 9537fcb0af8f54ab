"""Finds the tables in a grid of cells: their headers, their titles and their rows of figures."""

import itertools
import re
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

_DECIMAL = re.compile(r"\d[.,]\d")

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
    if any(map(is_number, row)):
        return False
    texts = [text for text in texts_of(row) if text]
    kinds = [heading_of(columns.renamed(path, text, count=False)).kind for text in texts]
    return "rate" in kinds and len(texts) > 1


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
    heading = ""
    for count, block in enumerate(blocks, 1):
        spanning = [texts_of(row) for row in block.above if _spans(row, block.header)]
        titles = [row for row in block.above if texts_of(row) not in spanning]
        above = [" ".join(texts_of(row)).strip("# ") for row in titles]
        name = (above or [f"curve {count}"])[-1] if len(blocks) > 1 else ""
        # Text above a curve's name is a heading, which holds until a title names other images.
        if len(above) > 1 or claimed_in(name, "title") or " on " in name:
            heading = "\n".join(above[:-1])
        about = "\n".join([tab, heading, *above[-1:]])
        name = " ".join(filter(None, [tab * by_tab, name]))
        found = [_column(block, n, spanning, path, columns) for n in range(len(block.header))]
        yield Sheet(found, name, about, list(block.rows), is_by_row=True)


def _spans(row: Cells, header: list[str]) -> bool:
    """Return whether a row above a header is about its columns, and is no title."""
    texts = texts_of(row)
    places = [n for n, text in enumerate(texts) if text]
    if len(places) < 2:
        return False
    # The words of a title stand next to one another, and differ.
    has_gap = places[-1] - places[0] >= len(places)
    return has_gap or not header[0] or texts[places[0]] == texts[places[1]]


def _column(
    block: _Block, place: int, spanning: list[list[str]], path: Path, columns: Columns
) -> Column:
    """Return a table's column. One that has words and no heading is called by its number."""
    cells, text = [cell_at(row, place) for row in block.rows.values()], block.header[place]
    over = cell_at(spanning[-1], place) or "" if spanning else ""
    if not text and over and not heading_of(over).is_measure:
        text = over
    elif not text and not all(is_blank(cell) or is_number(cell) for cell in cells):
        text = f"column {place + 1}"
    outer = [filled(row[: place + 1])[-1] for row in spanning[:-1]]
    return Column(columns.renamed(path, text), cells, " ".join([*outer, over]).strip() * bool(over))


def _value(cell: Any) -> float:
    return number(cell, ".") or number(cell, ",") or 0


def _rate_place(header: list[str]) -> int:
    return next((n for n, text in enumerate(header) if heading_of(text).kind == "rate"), 0)


def _upright(rows: dict[int, Cells], path: Path, columns: Columns) -> dict[int, Cells]:
    """Turn a table that has a row for each measure into one that has a column for each."""
    firsts = [row[0] for row in rows.values() if any(map(is_number, row))]
    if not is_header(firsts, path, columns):
        return rows
    turned: list[Cells] = []
    for has_numbers, part in itertools.groupby(rows.values(), lambda row: any(map(is_number, row))):
        lines = list(part)
        turned += itertools.zip_longest(*lines) if has_numbers else lines
    return dict(enumerate(turned, 1))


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
    # A measure that spans several columns has a name under each.
    has_names = any(
        low and not high and heading_of(over).is_measure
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
        elif not (
            _has_figures(row, measured) or (blocks and _is_pending(row, measured, blocks[-1]))
        ):
            if header and any(len(_DECIMAL.findall(str(cell))) > 1 for cell in row):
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


def _has_figures(row: Cells, measured: list[int]) -> bool:
    """Return whether a row has figures and is no title, even if they cannot be read."""
    cells = [cell_at(row, n) for n in measured]
    return any(map(is_number, cells)) or sum(bool(_DECIMAL.search(str(c))) for c in cells) > 1


def _is_pending(row: Cells, measured: list[int], block: _Block) -> bool:
    """Return whether a row is of a run without results yet: it has a setting or a known name."""
    last = texts_of(next(reversed(block.rows.values()), ()))
    texts = [(text, cell_at(last, n)) for n, text in enumerate(texts_of(row)) if text]
    is_known = any(is_number(text) or is_blank(text) or text == above for text, above in texts)
    return is_known and all(is_blank(cell_at(row, n)) for n in measured)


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
