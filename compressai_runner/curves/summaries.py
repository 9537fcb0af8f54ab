"""Finds the rows of a table that sum up other rows, and so are no rate points."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from compressai_runner.curves.headings import Heading
from compressai_runner.curves.numbers import is_number, number

_SUMMARY = re.compile(
    r"(mean|average|avg|median|overall|total|sum|min|max|std\w*|sd|standard dev\w*|bd.?rate)"
    r"\W*(value|dev\w*)?\W*",
    re.IGNORECASE,
)

Columns = Sequence[tuple[Heading, Sequence[Any]]]


def summary_rows(columns: Columns, mark: str) -> set[int]:
    """Return the indices of the rows that say that they are summaries, or whose figures show it."""
    return {*_by_word(columns), *_by_figures(columns, mark)}


def _by_word(columns: Columns) -> Iterator[int]:
    """Yield the rows with a word such as `mean`.

    In a column of names it counts only once and at the end, since a variant may be called so too.
    """
    for heading, cells in columns:
        words = [str(cell).strip().lower() for cell in cells]
        found, counts = {n for n, w in enumerate(words) if _SUMMARY.fullmatch(w)}, Counter(words)
        if heading.kind in ("setting", "seed") and any(map(is_number, cells)):
            yield from found
        yield from (row for row in found if words[row].startswith("bd"))
        row = len(cells) - 1
        while row > 1 and row in found and counts[words[row]] == 1:
            yield row
            row -= 1


def _by_figures(columns: Columns, mark: str) -> Iterator[int]:
    """Yield the rows without a setting that are the mean of the curve above them."""
    rates, qualities = (
        next(([number(cell, mark) or 0 for cell in c] for h, c in columns if h.kind == kind), [])
        for kind in ("rate", "quality")
    )
    run: list[tuple[float, float]] = []  # the points since the rate last changed its direction
    for row, point in enumerate(zip(rates, qualities, strict=False)):
        if len(run) > 1 and (point[0] - run[-1][0]) * (run[1][0] - run[0][0]) <= 0:
            is_mean, run = _is_mean_of(point, run) and not _is_labelled(columns, row), []
            if is_mean:
                yield row
                continue
        run.append(point)


def _is_mean_of(point: tuple[float, float], run: list[tuple[float, float]]) -> bool:
    rates, qualities = zip(*run, strict=True)
    return (
        len(run) > 2
        and max(rates) > 1.5 * min(rates)  # unlike the seeds of one point
        and math.isclose(point[0], statistics.fmean(rates), rel_tol=0.02)
        and math.isclose(point[1], statistics.fmean(qualities), rel_tol=0.002)
    )


def _is_labelled(columns: Columns, row: int) -> bool:
    """Return whether a row has a setting, or is the first of several under a new name."""
    return any(
        (heading.kind == "setting" and is_number(cells[row]))
        or (heading.kind == "codec" and cells[row - 1] != cells[row] in cells[row + 1 : row + 2])
        for heading, cells in columns
    )
