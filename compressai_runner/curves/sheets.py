"""Turns the columns that were found in someone's file into curves, or says what is ambiguous."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compressai_runner.curves.headings import SKIP, Heading, heading_of
from compressai_runner.curves.image_sets import claimed_in
from compressai_runner.curves.measures import comparable, is_quality, standard_name
from compressai_runner.curves.numbers import decimal_mark, is_blank, number
from compressai_runner.curves.stacked import label_texts, stacks
from compressai_runner.curves.summaries import summary_rows
from compressai_runner.support.console import listed, warn
from compressai_runner.support.errors import InputError

MAX_POINTS = 10_000
MAX_COLUMNS = 1000
# In `bpp_std` and `psnr_std`, these words name no second curve.
_STATISTICS = {"std", "sd", "var", "err", "ci", "min", "max", "est", "estimate", "estimated"}


@dataclass(frozen=True)
class Column:
    """One column's heading and cells. `above` is the text over it, such as a codec's name."""

    heading: str
    cells: Sequence[Any]
    above: str = ""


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
    facts: dict[str, Any] = field(default_factory=dict)
    #: Whether it was written point by point, and not as a list for each measure.
    is_by_row: bool = False


@dataclass(frozen=True)
class Figures:
    """One curve of a sheet: its points in our spelling, and what the sheet says of it."""

    name: str
    points: list[dict[str, float]]
    #: Each point's lambda, QP or the like, as text, or empty.
    settings: list[str]
    images: str
    seed: str


_Read = tuple[Heading, Column]


def figures_in(sheet: Sheet, where: str) -> list[Figures]:
    """Return a sheet's curves, whether they stand side by side or one below the other."""
    longest = max((len(column.cells) for column in sheet.columns), default=0)
    if longest > MAX_POINTS or len(sheet.columns) > MAX_COLUMNS:
        raise InputError(f"{where} has over {MAX_POINTS:,} points or {MAX_COLUMNS:,} columns.")
    read = [(heading_of(c.heading), c) for c in sheet.columns if c.heading not in ("", SKIP)]
    read = [(heading, column) for heading, column in read if column.cells]
    mark = decimal_mark(cell for h, column in read if h.is_measure for cell in column.cells)
    if mark is None:
        raise InputError(
            f"{where}: its commas may be decimal marks, or may group thousands. Write the numbers "
            "with a decimal point, and without grouping."
        )
    if sheet.is_by_row:
        read = _without_summaries(read, sheet, mark, where)
    found: list[Figures] = []
    for name, group in _side_by_side(read, sheet.is_by_row, where):
        points = _points(group, sheet, mark, where)
        rows = range(max(points) + 1)  # a name may stand beside a run that has no results
        texts = (
            (h, label_texts(h, [cell_at(c.cells, row) for row in rows], bool(sheet.lines)))
            for h, c in group
            if not h.is_measure
        )
        labels = [(heading, [cells[row] for row in points]) for heading, cells in texts]
        figures = list(points.values())
        for codec, images, seed, settings in stacks(labels, figures, sheet.is_by_row, where):
            is_set = codec and not images and claimed_in(name, "title")  # `Kodak` over its columns
            parts = [codec] if is_set else [sheet.name * bool(name), name, codec]
            named = " ".join(filter(None, parts)) or sheet.name
            own = [figures[place] for place in settings]
            found.append(
                Figures(named, own, [*settings.values()], name if is_set else images, seed)
            )
    return found


def cell_at(cells: Sequence[Any], place: int) -> Any:
    """Return a cell of a row or a column, or None beyond its end."""
    return cells[place] if place < len(cells) else None


def _without_summaries(read: list[_Read], sheet: Sheet, mark: str, where: str) -> list[_Read]:
    """Empty the rows that sum up others, and say so."""
    rows = summary_rows([(heading, column.cells) for heading, column in read], mark)
    if rows:
        unit, places = ("line", sheet.lines) if sheet.lines else ("point", range(1, max(rows) + 2))
        named = listed([str(places[row]) for row in sorted(rows)])
        warn(f"{where}, {unit} {named}: taken for a summary of other rows, and passed over")
    return [
        (h, replace(c, cells=[None if n in rows else cell for n, cell in enumerate(c.cells)]))
        for h, c in read
    ]


def _side_by_side(
    read: list[_Read], is_by_row: bool, where: str
) -> Iterator[tuple[str, list[_Read]]]:
    """Yield the name and the columns of each curve that has a rate column of its own.

    Columns that all of them share, such as `method`, go with each.
    """
    rates = [heading for heading, _ in read if heading.kind == "rate"]
    rates = [heading for heading in rates if heading.name != "rate"] or rates
    labels = {heading.label for heading, _ in read if heading.kind == "quality"}
    if not rates:
        raise InputError(
            f"{where} holds no curve: none of its columns is a rate. Name them, as in "
            "--columns bpp,psnr, or rename one, as in --columns size=bpp."
        )
    labels = labels & {heading.label for heading in rates} - _STATISTICS
    if len(labels) > 1 and (is_by_row or "" not in labels):  # `VTM bpp`, `VTM PSNR`, ...
        for label in dict.fromkeys(h.label for h in rates if h.label in labels):
            own = [(h, c) for h, c in read if h.is_measure and h.label == label]
            spelt = re.search(r"[\W_]+".join(label.split()), own[0][0].text, re.IGNORECASE)
            shared = [(h, c) for h, c in read if not (h.is_measure or _names_any(h, labels))]
            yield spelt[0] if spelt else label, shared + [(replace(h, label=""), c) for h, c in own]
        return
    measures = [n for n, (heading, _) in enumerate(read) if heading.is_measure]
    starts = [n for n in measures if read[n][0].text == read[measures[0]][0].text]
    if len(starts) == 1:
        yield "", read
        return
    starts = _with_own_settings(read, starts)
    for count, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=True), 1):
        names = [column.above for _, column in read[start:end] if column.above]
        yield names[0] if names else f"curve {count}", read[: starts[0]] + read[start:end]


def _names_any(heading: Heading, labels: set[str]) -> bool:
    words = f" {heading.name.replace('-', ' ')} "
    return any(f" {label} " in words for label in labels)


def _with_own_settings(read: list[_Read], starts: list[int]) -> list[int]:
    """Move each curve's start from its first measure back to the columns that lead up to it."""
    named = []
    for start in starts:
        while start and not read[start][1].above and not read[start - 1][0].is_measure:
            start -= 1
        named.append(start)
    if all(read[start][1].above for start in named):
        return named
    while starts[0]:
        first, second = (read[start - 1][0] for start in starts[:2])
        if first.text != second.text and not first.kind == second.kind == "setting":
            break
        starts = [start - 1 for start in starts]
    return starts


def _measures(group: list[_Read], is_by_row: bool, where: str) -> dict[str, _Read]:
    """Choose the column of each measure. A heading with further words yields to a plain one."""
    found: dict[str, _Read] = {}
    if not is_by_row:  # as CompressAI reads such lists: `bpp` is the rate, whatever `bpp_total` is
        exact = {
            heading.name for heading, _ in group if standard_name(heading.text) == heading.name
        }
        group = [
            (replace(h, label=h.text) if h.name in exact - {standard_name(h.text)} else h, c)
            for h, c in group
        ]
    rates = [heading for heading, _ in group if heading.kind == "rate"]
    rates = [heading for heading in rates if heading.name != "rate"] or rates
    rates = [heading for heading in rates if not heading.label] or rates
    if not rates or rates[0].name == "rate":
        text = rates[0].text if rates else "rate"
        raise InputError(
            f"{where} does not say in which unit `{text}` is. Add --columns '{text}=bpp', or "
            "kbps or mbps."
        )
    for heading, column in group:
        plain = heading.kind == "quality" and heading.label in ("", rates[0].label)
        name = heading.name if plain or heading in rates else standard_name(heading.text)
        if heading.kind == "rate" and heading not in rates:
            continue
        if name in found and (heading.is_measure or found[name][0].is_measure):
            first = found[name][0].text
            raise InputError(
                f"{where} has two lists that mean `{name}`: `{first}` and `{heading.text}`. Keep "
                f"one, or pass one over with --columns '{first}={SKIP}'."
                + " If they are parts of one rate, add their sum."
                * (heading.kind == "rate")
            )
        found.setdefault(name, (heading, column))
    return found


def _points(group: list[_Read], sheet: Sheet, mark: str, where: str) -> dict[int, dict[str, float]]:
    """Return the measures of each row that has any, by the row's index."""
    lists: dict[str, list[float | None]] = {}
    measures = _measures(group, sheet.is_by_row, where)
    for name, (heading, column) in measures.items():
        values = [number(cell, mark) for cell in column.cells]
        odd = [n for n, v in enumerate(values) if v is None and not is_blank(column.cells[n])]
        if odd and heading.is_measure:
            place = f"{where}, line {sheet.lines[odd[0]]}" if sheet.lines else where
            raise InputError(
                f"{place}: `{heading.text}` must hold plain numbers, all with the same decimal "
                f"mark, not {column.cells[odd[0]]!r:.40}."
            )
        # In a table, whole numbers under an unknown heading are a setting, and no measure.
        is_setting = sheet.lines and all(value is None or value.is_integer() for value in values)
        if heading.is_measure or (heading.kind == "other" and not odd and not is_setting):
            lists[name] = [value and value * heading.scale for value in values]
    rate = "bpp" if "bpp" in lists else "bitrate"
    for name, values in lists.items():
        if len(values) != len(lists[rate]):
            counts = f"{len(lists[rate])} values of `{rate}`, but {len(values)} of `{name}`"
            raise InputError(f"{where} has {counts}.")
    vital = [values for name, values in lists.items() if measures[name][0].is_measure]
    rows = [n for n in range(len(lists[rate])) if any(each[n] is not None for each in vital)]
    points = {n: comparable({name: values[n] for name, values in lists.items()}) for n in rows}
    for n in (n for n, point in points.items() if point.get(rate, 0) <= 0):
        place = f"{where}, line {sheet.lines[n]}" if sheet.lines else where
        raise InputError(f"{place}: every `{rate}` must be a number above 0.")
    if not any(is_quality(name) for point in points.values() for name in point):
        raise InputError(
            f"{where} has no measure of quality. Add a list such as `psnr-rgb`, or name its "
            "column, as in --columns y=psnr."
        )
    return points
