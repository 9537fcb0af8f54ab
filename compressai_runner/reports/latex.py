"""Writes a table as LaTeX that fits a paper's column or page, with no package but booktabs.

Headings and long names are broken into lines. Columns that still do not fit go on in a second
table below the first, so nothing is cut off or scaled down.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from compressai_runner.reports.latex_text import SIZE, escaped, one_line, width
from compressai_runner.reports.tables import Column, Table
from compressai_runner.visuals.labels import shortened, wrapped

# In points. CVPR's column is 237 wide and its page 496; IEEE's are wider.
COLUMN_WIDTH, PAGE_WIDTH = 236, 490
_GAP = 8
# Names and headings are broken into lines down to this width.
_LEAST_TEXT = 48


@dataclass
class _Shown:
    """A column with its title and cells as they are printed, and the width that it is given."""

    column: Column
    title: str
    cells: list[str]
    room: float = 0

    def __post_init__(self) -> None:
        # A minus is as wide as a plus.
        cells = [cell.replace("-", "+") for cell in self.cells] if self.column.spec else self.cells
        heading = min(max(map(width, self.title.split())), _LEAST_TEXT)
        self.most = max(heading, *map(width, cells))
        self.least = self.most if self.column.spec else min(self.most, max(heading, _LEAST_TEXT))
        self.most = max(self.most, width(self.title))


def latex(table: Table, compact: bool = False) -> str:
    """Return a table to `\\input` inside the paper's own `table` or `table*`, with its caption."""
    kinds, limit = (("compact",), COLUMN_WIDTH) if compact else (("compact", "full"), PAGE_WIDTH)
    if compact and table.compact:
        table = table.compact
    titles = shortened([column.title for column in table.columns])
    columns = [
        _Shown(column, titles[n], shortened([column.show(row[n]) for row in table.rows]))
        for n, column in enumerate(table.columns)
        if column.latex in kinds
    ]
    parts = [_tabular(part, limit) for part in _parts(columns, table.keys, limit)]
    body = "\\\\\n\\noalign{\\medskip}\n".join(parts)
    if len(parts) > 1:
        body = f"\\begin{{tabular}}{{@{{}}l@{{}}}}\n{body}\n\\end{{tabular}}"
    comments = (table.title, *table.notes, rf"Needs \usepackage{{booktabs}}, and {limit} pt.")
    font = rf"\fontsize{{{SIZE}}}{{{SIZE + 2}}}\selectfont\setlength{{\tabcolsep}}{{{_GAP // 2}pt}}"
    # In a comment too, TeX would read `^^M` as a line's end.
    above = "".join(f"% {one_line(line).replace('^^', '^ ^')}\n" for line in comments)
    return f"{above}{{{font}%\n{body}}}%\n"


def _parts(columns: list[_Shown], keys: int, limit: float) -> Iterator[list[_Shown]]:
    """Divide the columns among as few tables as fit. Each starts with the `keys` first ones."""
    part = columns[:keys]
    for column in columns[keys:]:
        if len(part) > keys and _total([each.least for each in (*part, column)]) > limit:
            yield part
            part = columns[:keys]
        part.append(column)
    yield part


def _total(widths: Sequence[float]) -> float:
    return sum(widths) + _GAP * (len(widths) - 1)


def _share_room(part: list[_Shown], limit: float) -> None:
    """Give the spare width to the columns of text, the narrowest first, and then to headings."""
    for each in part:
        each.room = each.least
    for is_text in (True, False):
        wanting = sorted((c for c in part if is_text != bool(c.column.spec)), key=lambda c: c.most)
        for count, each in enumerate(wanting):
            spare = max(limit - _total([column.room for column in part]), 0)
            each.room = min(each.most, each.room + spare / (len(wanting) - count))


def _tabular(part: list[_Shown], limit: float) -> str:
    _share_room(part, limit)
    sides = ["r" if each.column.spec else "l" for each in part]

    def lines(text: str, place: int, edge: str) -> str:
        found = [escaped(line) for line in wrapped(one_line(text), part[place].room + 0.01, width)]
        begin, body = rf"\begin{{tabular}}[{edge}]{{@{{}}{sides[place]}@{{}}}}", r"\\".join(found)
        return body if len(found) == 1 else rf"{begin}{body}\end{{tabular}}"

    def cell(place: int, text: str) -> str:
        if text and part[place].column.spec:
            return re.sub(r"[-+]?[\d.]+", r"$\g<0>$", text)
        return lines(text, place, "t") if text else "--"

    heading = [lines(each.title, place, "b") for place, each in enumerate(part)]
    texts = zip(*(each.cells for each in part), strict=True)
    rows = [" & ".join(map(cell, range(len(part)), row)) for row in texts]
    # Without a gap, names of several lines would run together.
    end = r" \\\addlinespace[2pt]" if any(r"\\" in row for row in rows) else r" \\"
    return "\n".join(
        [
            rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
            r"\toprule",
            " & ".join(heading) + r" \\",
            r"\midrule",
            *(row + end for row in rows),
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )
