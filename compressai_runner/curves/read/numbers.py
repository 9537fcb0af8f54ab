"""Reads numbers as they are typed into tables: `0,1235`, `1 234.5`, `**29.1 dB**` or `1e-2`."""

import math
import re
from collections.abc import Iterable
from typing import Any

_NUMBER = re.compile(r"[-+]?(\d[\d.,' ]{0,40}|[.,]\d{1,40})(e[-+]?\d{1,3})?")
# Most cells are like this, and need none of the work below.
_SIMPLE = {mark: re.compile(rf" *[0-9]{{1,20}}(\{mark}[0-9]{{1,20}})? *") for mark in ".,"}
_MAX_LENGTH = 150
_UNIT = re.compile(r"\s*(db|bpp)$")
# The emphasis of Markdown and LaTeX, and a spread after the figure. U+FF71 is Windows' ± in a file
# that was taken for Shift-JIS, where that byte is a letter.
_MARKUP = re.compile(
    r"\\(textbf|mathbf|textit|emph|underline|bfseries|bf|bm)|[*${}]|(±|\uff71|\\pm|\+/-).*"
)
_BLANKS = {"", "-", "--", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null", "none"}
# With 1 to 3 digits before it and 3 after, a mark may be a decimal one or group thousands.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_blank(cell: Any) -> bool:
    """Return whether a cell is empty, or says that there is no value."""
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _BLANKS)


def is_number(cell: Any) -> bool:
    """Return whether a cell is a number, with either decimal mark."""
    return any(number(cell, mark) is not None for mark in ".,")


def number(cell: Any, mark: str) -> float | None:
    """Return a cell's value, given the table's decimal mark, or None if it is no such number."""
    if type(cell) in (int, float):
        return float(cell) if abs(cell) < 1e100 else math.nan
    if not isinstance(cell, str) or len(cell) > _MAX_LENGTH:
        return None
    if _SIMPLE[mark].fullmatch(cell):
        return float(cell.replace(",", "."))
    if not _NUMBER.fullmatch(text := _plain(cell)):
        return None
    groups = "[,' ]" if mark == "." else "[.' ]"
    if grouped := re.match(rf"[-+]?[1-9]\d{{0,2}}({groups}\d{{3}})+(?!\d)", text):
        text = re.sub(groups, "", grouped[0]) + text[grouped.end() :]
    if re.search(groups, text) or text.count(mark) > 1:
        return None
    return float(text.replace(mark, "."))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """Return the decimal mark of a table's numbers, or None if their commas could mean either."""
    texts = [_plain(cell) for cell in cells if isinstance(cell, str)]
    for text in (text for text in texts if not _EITHER.fullmatch(text)):
        if len(marks := [mark for mark in ".," if number(text, mark) is not None]) == 1:
            return marks[0]
    return None if any("," in text and is_number(text) for text in texts) else "."


def _plain(cell: str) -> str:
    text = " ".join(cell.lower().split()).replace("\u2212", "-").replace("\u2019", "'")
    return _UNIT.sub("", _MARKUP.sub("", text).strip())
