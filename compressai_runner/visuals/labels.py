"""Fits long names into legends and tables, and keeps them readable and distinct."""

import re
from collections.abc import Callable, Iterator, Sequence
from os.path import commonprefix

# A word breaks after a hyphen or another mark, but not at a decimal point.
_PIECE = re.compile(r"(?:[^ =/_,.-]|\.\d)+[ =/_,.-]*|.")
# In letters: the longest name that stays whole, and how much of its start a longer one keeps.
_MOST, _START = 128, 40


def shortened(names: Sequence[str]) -> list[str]:
    """Cut each long name to its start, its end and the places where it departs from the others."""
    distinct = set(names)
    short = {name: _cut(name, distinct) if len(name) > _MOST else name for name in distinct}
    if len(set(short.values())) < len(distinct):
        return list(names)
    return [short[name] for name in names]


def wrapped(text: str, limit: float, width: Callable[[str], float] = len) -> list[str]:
    """Break text into lines: between words, else after marks, else anywhere."""
    lines = [""]
    for part in _parts(" ".join(text.split()), limit, width):
        if lines[-1] and width((lines[-1] + part).rstrip()) > limit:
            lines.append("")
        lines[-1] += part
    return [line.strip() for line in lines]


def _cut(name: str, names: set[str]) -> str:
    forks = {len(commonprefix([name, other])) for other in names}  # noqa: RUF071 (not paths)
    text, start = "", 0
    for part in _parts(name, _START, len):
        # A few letters' margin keeps `N_` before `128`. A name's fork with itself is its end.
        if start < _START or any(start - 3 <= fork <= start + len(part) + 3 for fork in forks):
            text += part
        elif not text.endswith("… "):
            text += "… "
        start += len(part)
    return text


def _parts(text: str, limit: float, width: Callable[[str], float]) -> Iterator[str]:
    """Divide text into words, too wide a word into pieces, and too wide a piece into letters."""
    for word in re.findall(r"\S+\s*|\s+", text):
        for piece in [word] if width(word.rstrip()) <= limit else _PIECE.findall(word):
            yield from [piece] if width(piece.rstrip()) <= limit else piece
