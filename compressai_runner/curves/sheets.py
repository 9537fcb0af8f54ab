"""Turns the columns that were found in someone's file into curves, or says what is ambiguous."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compressai_runner.curves.headings import SKIP, Heading, heading_of
from compressai_runner.curves.measures import comparable, is_quality, standard_name
from compressai_runner.curves.numbers import decimal_mark, is_blank, number
from compressai_runner.support.errors import InputError

MAX_POINTS = 10_000
MAX_COLUMNS = 1000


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


@dataclass(frozen=True)
class Figures:
    """One curve of a sheet: its points in our spelling, and what the sheet says of it."""

    name: str
    points: list[dict[str, float]]
    images: str = ""
    seed: str = ""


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
    found: list[Figures] = []
    for name, group in _side_by_side(read, where):
        points = _points(group, sheet, mark, where)
        for (codec, images, seed), rows in _stacked(group, points, bool(sheet.lines), where):
            named = " ".join(filter(None, (name, codec))) or sheet.name
            found.append(Figures(named, [points[row] for row in rows], images, seed))
    return found


def _side_by_side(read: list[_Read], where: str) -> Iterator[tuple[str, list[_Read]]]:
    """Yield the name and the columns of each curve that has a rate column of its own."""
    rates = [heading for heading, _ in read if heading.kind == "rate"]
    rates = [heading for heading in rates if heading.name != "rate"] or rates
    labels = {heading.label for heading, _ in read if heading.kind == "quality"}
    if not rates:
        raise InputError(
            f"{where} holds no curve: none of its columns is a rate. Name them, as in "
            "--columns bpp,psnr, or rename one, as in --columns size=bpp."
        )
    if len({heading.label for heading in rates} & labels) > 1:  # `VTM bpp`, `VTM PSNR`, ...
        for label in dict.fromkeys(h.label for h in rates if h.label in labels):
            own = [(h, c) for h, c in read if h.is_measure and h.label == label]
            spelt = re.search(r"[\W_]+".join(label.split()), own[0][0].text, re.IGNORECASE)
            yield spelt[0] if spelt else label, [(replace(h, label=""), c) for h, c in own]
        return
    measures = [n for n, (heading, _) in enumerate(read) if heading.is_measure]
    starts = [n for n in measures if read[n][0].text == read[measures[0]][0].text]
    if len(starts) == 1:
        yield "", read
        return
    lead = measures[0] if read[0][0].text == read[starts[1] - measures[0]][0].text else 0
    starts = [start - lead for start in starts]  # each curve may begin with a setting of its own
    for count, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=True), 1):
        names = [column.above for _, column in read[start:end] if column.above]
        yield names[0] if names else f"curve {count}", read[start:end]


def _measures(group: list[_Read], where: str) -> dict[str, _Read]:
    """Choose the column of each measure. A heading with further words yields to a plain one."""
    found: dict[str, _Read] = {}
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
            )
        found.setdefault(name, (heading, column))
    return found


def _points(group: list[_Read], sheet: Sheet, mark: str, where: str) -> dict[int, dict[str, float]]:
    """Return the measures of each row that has any, by the row's index."""
    lists: dict[str, list[float | None]] = {}
    measures = _measures(group, where)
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


def _stacked(
    group: list[_Read], points: dict[int, dict[str, float]], is_table: bool, where: str
) -> Iterator[tuple[tuple[str, ...], list[int]]]:
    """Yield the codec, the images and the seed of each curve, with the indices of its rows."""
    texts = [(heading, _filled(column.cells, list(points))) for heading, column in group]
    texts = [(heading, cells) for heading, cells in texts if not heading.is_measure]
    for heading, cells in texts:
        if heading.kind == "image" and len({*cells} - {""}) > 1:
            raise InputError(
                f"{where} has a row for each `{heading.text}`. A curve is of the means over the "
                f"images: average the rows of each setting. If `{heading.text}` is no image, add "
                f"--columns '{heading.text}={SKIP}'."
            )
    # `q1`, `q2`, ... under `model` are the points of one curve, and not curves of one point.
    codecs = [c for h, c in texts if h.kind == "codec" and not _are_numbered(c)]
    if is_table and not codecs:  # words that repeat tell curves apart, in any language
        words = (c for h, c in texts if h.kind == "other" and all(_stems([cell]) for cell in c))
        codecs = [cells for cells in words if 1 < len({*cells}) <= len(cells) / 2]
    parts = [codecs, *([c for h, c in texts if h.kind == kind] for kind in ("set", "seed"))]
    curves: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for place in range(len(points)):
        curves[tuple(" ".join(cells[place] for cells in part) for part in parts)].append(place)
    rows = list(points)
    for key, places in curves.items():
        distinct = list({tuple(points[rows[n]].items()): n for n in places}.values())
        settings = [[cells[n] for n in distinct] for h, cells in texts if h.kind == "setting"]
        if is_table and settings and len({*zip(*settings, strict=True)}) < len(distinct):
            raise InputError(
                f"{where} has one setting on several rows, so it holds several curves. Name the "
                "column that tells them apart, as in --columns N=codec."
            )
        yield key, [rows[n] for n in distinct]


def _filled(cells: Sequence[Any], rows: list[int]) -> list[str]:
    """Return these rows' cells as text. A blank one repeats the last, as merged cells do.

    Texts that differ only in letter case all get the first one's spelling.
    """
    texts, spelt = [""], dict[str, str]()
    for cell in (cells[row] if row < len(cells) else None for row in rows):
        text = texts[-1] if is_blank(cell) else " ".join(str(cell).split())
        texts.append(spelt.setdefault(unicodedata.normalize("NFKC", text).casefold(), text))
    return texts[1:]


def _stems(cells: Sequence[str]) -> set[str]:
    return {re.sub(r"[\W\d_]+|(?<=\d)e(?=[-+\d])", "", cell.lower()) for cell in cells} - {""}


def _are_numbered(cells: list[str]) -> bool:
    return len({*cells}) == len(cells) > 1 and len(_stems(cells)) <= 1
