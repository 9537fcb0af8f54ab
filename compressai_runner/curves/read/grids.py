"""Finds the tables in a grid of cells: their headers, their titles and their rows of figures."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compressai_runner.curves.read.headings import SKIP, Reader, heading_of, headings_in
from compressai_runner.curves.read.numbers import is_blank, is_number
from compressai_runner.curves.read.sheets import Column, Sheet, cell_at, texts_of
from compressai_runner.curves.read.stacked import filled
from compressai_runner.curves.result.image_sets import claimed_in
from compressai_runner.support.errors import InputError

_DECIMAL = re.compile(r"\d[.,]\d")

Cells = Sequence[Any]


@dataclass
class _Table:
    """A header, with the titles above it and the rows below it, by their line."""

    header: list[str]
    titles: list[str]
    #: The name over each column, where curves stand side by side.
    names: list[str]
    rows: dict[int, Cells] = field(default_factory=dict)


class GridReader(Reader):
    """Finds the sheets in the grids of one file."""

    def is_header(self, row: Cells) -> bool:
        """Return whether a row is of headings, one of them a rate's."""
        if any(map(is_number, row)):
            return False
        kinds = [self.heading(text).kind for text in texts_of(row) if text]
        return "rate" in kinds and len(kinds) > 1

    def measure_places(self, header: Cells) -> list[int]:
        """Return the places of the rates and qualities in a header, or else all of its places."""
        found = [n for n, text in enumerate(texts_of(header)) if self.heading(text).is_measure]
        return found if len(found) > 1 else list(range(len(header)))

    def sheets(self, grid: Sequence[Cells], tab: str = "", by_tab: bool = False) -> Iterator[Sheet]:
        """Yield a grid's tables. `tab` is its worksheet's title, which names them if `by_tab`."""
        rows = self._upright({n: r for n, r in enumerate(grid, 1) if not all(map(is_blank, r))})
        tables = self._tables(rows)
        heading = ""
        for count, table in enumerate(tables, 1):
            name = (table.titles or [f"curve {count}"])[-1] if len(tables) > 1 else ""
            # Text above a curve's name is a heading, which holds until a title names other images.
            if len(table.titles) > 1 or claimed_in(name, "title") or " on " in name:
                heading = "\n".join(table.titles[:-1])
            about = "\n".join([tab, heading, *table.titles[-1:]])
            name = f"{tab} {name}".strip() if by_tab else name
            yield Sheet(list(self._columns(table)), name, about, list(table.rows))

    def _upright(self, rows: dict[int, Cells]) -> dict[int, Cells]:
        """Turn a table that has a row for each measure into one that has a column for each."""
        if not self.is_header([row[0] for row in rows.values() if any(map(is_number, row))]):
            return rows
        turned: list[Cells] = []
        for has_numbers, part in itertools.groupby(rows.values(), lambda r: any(map(is_number, r))):
            lines = list(part)
            turned += itertools.zip_longest(*lines) if has_numbers else lines
        return dict(enumerate(turned, 1))

    def _tables(self, rows: dict[int, Cells]) -> list[_Table]:
        """Split the rows into tables. A title or another header between numbers starts one."""
        has_header = any(map(self.is_header, rows.values()))
        listed = self.listed(has_header)
        tables: list[_Table] = []
        texts: list[list[str]] = []  # the rows since the last figures
        for line, row in rows.items():
            is_awaited = not tables and (listed or not has_header)
            has_figures = is_awaited and sum(map(is_number, row)) > 1
            if not has_figures and (self.is_header(row) or not self._is_point(row, texts, tables)):
                texts.append(texts_of(row))
                continue
            if is_awaited:
                tables.append(self._unheaded(listed, texts, line, row))
            elif texts:
                table = self._headed(texts, tables, bool(listed))
                if not tables or table.titles or table.header != tables[-1].header:
                    tables.append(table)
            if any(map(is_number, row[len(tables[-1].header) :])):
                raise InputError(
                    f"{self.path}, line {line}: it has more numbers than headings. With decimal "
                    "commas, put `;` between the columns. If a heading is missing, add it."
                )
            tables[-1].rows[line], texts = row, []
        if not tables:
            raise InputError(f"{self.path} holds no curve: no line of it has a rate and a quality.")
        return tables

    def _is_point(self, row: Cells, texts: list[list[str]], tables: list[_Table]) -> bool:
        """Return whether a row is a point and no title, even if its figures are absent or bad."""
        headers = [table.header for table in tables[-1:]] + list(filter(self.is_header, texts))
        if not headers:
            return False
        cells = texts_of([cell_at(row, place) for place in self.measure_places(headers[-1])])
        if any(map(is_number, cells)) or len(_DECIMAL.findall(" ".join(cells))) > 1:
            return True
        labels = [cell for cell in texts_of(row) if cell]
        is_awaited = len(labels) > 1 or is_number(labels[0])  # a run that has no results yet
        return bool(tables) and not texts and is_awaited and all(map(is_blank, cells))

    def _unheaded(self, listed: list[str], texts: list[list[str]], line: int, row: Cells) -> _Table:
        """Start a table under the user's headings, or under those that its comments name."""
        titles = [_title(each) for each in texts if not self.is_header(each)]
        header = listed or headings_in("\n".join(titles))
        width = max(n for n, cell in enumerate(row, 1) if not is_blank(cell))
        if len(header) != width:
            fault = f"--columns names {len(listed)}" if listed else "it does not say what they hold"
            raise InputError(
                f"{self.path}, line {line}: it has {width} columns, and {fault}. Name them all in "
                f"their order with --columns={','.join(['NAME'] * width)}, by names such as qp, "
                f"bpp, kbps, psnr-rgb and psnr-y. The name {SKIP} passes a column over."
            )
        return _Table(header, titles, [])

    def _headed(self, texts: list[list[str]], tables: list[_Table], is_listed: bool) -> _Table:
        """Start a table from the text before its figures. Without a header, the last one holds."""
        places = [n for n, row in enumerate(texts) if self.is_header(row)]
        if is_listed or not places:
            titles = [_title(row) for n, row in enumerate(texts) if n not in places]
            return replace(tables[-1], titles=titles, rows={})
        place = places[-1]
        header, names, titles = texts[place], [], []
        for n, row in enumerate(texts):
            joined = _joined(row, header) if n < place else _joined(header, row)
            if abs(n - place) == 1 and self._refines(row, joined):
                header = joined
            elif abs(n - place) == 1 and self._rates_repeat(header) and sum(map(bool, row)) > 1:
                names = filled([*row, *[""] * len(header)])
            elif n != place:
                titles.append(_title(row))
        return _Table(header, titles, names)

    def _refines(self, row: list[str], joined: list[str]) -> bool:
        """Return whether a row beside a header is part of it, as `Y`, `U` and `V` under `PSNR`.

        It is if it has only words that we know, or if it starts at a quality, as no title does.
        """
        own = [self.heading(text) for text, cell in zip(joined, row, strict=False) if cell]
        measures = [heading for heading in own if heading.is_measure]
        is_indented = not row[0] and own[0].kind == "quality" and not self._rates_repeat(joined)
        return bool(measures) and (is_indented or not any(each.label for each in measures))

    def _rates_repeat(self, header: list[str]) -> bool:
        rates = [each.name for each in map(self.heading, header) if each.kind == "rate"]
        return len({*rates}) < len(rates)

    def _columns(self, table: _Table) -> Iterator[Column]:
        """Yield a table's columns. One that has words and no heading is called by its number."""
        for place, text in enumerate(table.header):
            cells = [cell_at(row, place) for row in table.rows.values()]
            has_words = not all(is_blank(cell) or is_number(cell) for cell in cells)
            text = text or (f"column {place + 1}" if has_words else SKIP)
            name = cell_at(table.names, place) or ""
            yield Column(self.heading(text, is_final=True), cells, name)


def _title(row: list[str]) -> str:
    return " ".join(filter(None, row)).strip("# ")


def _joined(upper: list[str], lower: list[str]) -> list[str]:
    """Return the headings that two rows make together. An upper cell spans empty ones."""
    pairs = list(itertools.zip_longest(upper, lower, fillvalue=""))
    found = []
    for (high, low), over in zip(pairs, filled([high for high, _ in pairs]), strict=True):
        is_whole = heading_of(low).kind != "other" and heading_of(over).is_measure
        found.append(f"{high if is_whole or not low else over} {low}".strip())
    return found
