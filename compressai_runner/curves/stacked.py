"""Tells apart the curves whose rows stand one below the other, or says that it cannot."""

import itertools
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from compressai_runner.curves.headings import IMAGE_NAME, SKIP, Heading
from compressai_runner.curves.numbers import is_blank, is_number, number
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError

_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[-+]?\d+)?", re.IGNORECASE)
# A setting and a seed, as they stand in the name of a run.
_MARKED = {
    "setting": re.compile(
        rf"(?:^|[\W_])(?:qp?|quality|crf|la?mbda|λ)[=_ ]?({_NUMBER.pattern})\)?", re.IGNORECASE
    ),
    "seed": re.compile(r"(?:^|[\W_])seed[=_ ]?(\d+)\)?", re.IGNORECASE),
}

#: A column that is no measure, with its text for each point.
Label = tuple[Heading, list[str]]


class Stack(NamedTuple):
    """Holds what tells one curve from the others, and each of its points' place and setting."""

    codec: str
    images: str
    seed: str
    settings: dict[int, str]


def stacks(
    labels: list[Label], points: Sequence[dict[str, float]], is_by_row: bool, where: str
) -> Iterator[Stack]:
    """Yield the curves that these points make.

    `is_by_row` is false for a list for each measure, which is one curve unless it clearly is not.
    """
    rates = [point.get("bpp") or point["bitrate"] for point in points]
    if not is_by_row:
        labels = [(h, c) for h, c in labels if len({*c}) == 1 or _overlap(c, rates)]
    _check_means(labels, where)
    labels = [_as_names(*each, rates, where) for each in _taken_apart(labels, rates)]
    if not any(heading.kind == "codec" for heading, _ in labels):
        labels = _with_names_found(labels, rates)
    codecs, sets, seeds, settings = (
        _joined(labels, (kind,), len(points)) for kind in ("codec", "set", "seed", "setting")
    )
    for (codec, images), places in _groups(list(zip(codecs, sets, strict=True))).items():
        own_settings, own_rates = _picked(settings, places), _picked(rates, places)
        if is_by_row:
            others = [(h, _picked(c, places)) for h, c in labels if h.kind == "other"]
            _check_others(others, own_settings, own_rates, where)
        for seed, among in _groups(_seeds(_picked(seeds, places), own_settings, own_rates)).items():
            distinct = list({(*points[places[n]].items(),): places[n] for n in among}.values())
            if is_by_row:
                _check_one(_picked(settings, distinct), _picked(rates, distinct), where)
            yield Stack(codec, images, seed, {n: settings[n] for n in distinct})


def label_texts(heading: Heading, cells: Sequence[Any], are_merged: bool) -> list[str]:
    """Return cells as text. If they `are_merged`, an empty name repeats the one above.

    Texts that differ only in letter case all get the first one's spelling.
    """
    texts, spelt = [], dict[str, str]()
    for cell in cells:
        text = "" if cell is None else " ".join(str(cell).split())
        if heading.kind == "setting" and is_number(text):  # `0.010` is `0.01`
            text = repr(number(text, ".") or number(text, ","))
        texts.append(spelt.setdefault(unicodedata.normalize("NFKC", text).casefold(), text))
    # A seed is repeated only within its codec, since an anchor below it has none.
    return filled(texts) if are_merged and heading.kind != "seed" else texts


def filled(texts: Sequence[str]) -> list[str]:
    """Return texts in which each empty one repeats the last, as merged cells do."""
    found = [""]
    for text in texts:
        found.append(text or found[-1])
    return found[1:]


def _check_means(labels: list[Label], where: str) -> None:
    for heading, cells in labels:
        if len({*cells} - {""}) > 1 and (
            heading.kind == "image" or all(map(IMAGE_NAME.fullmatch, cells))
        ):
            raise InputError(
                f"{where} has a row for each `{heading.text}`. A curve is of the means over the "
                f"images: average the rows of each setting. If `{heading.text}` is no image, add "
                f"--columns '{heading.text}={SKIP}'."
            )


def _joined(labels: list[Label], kinds: tuple[str, ...], count: int) -> list[str]:
    """Return each point's texts in the columns of these kinds, as one text."""
    columns = [cells for heading, cells in labels if heading.kind in kinds]
    return [" ".join(cells[n] for cells in columns).strip() for n in range(count)]


def _taken_apart(labels: list[Label], rates: list[float]) -> list[Label]:
    """Split the names of runs, such as `wide_q1_seed0`, into a name, a setting and a seed."""
    found, kinds = [], {heading.kind for heading, _ in labels}
    keys = _joined(labels, ("codec", "set", "seed"), len(rates))
    counts = Counter(keys)  # `Q8` on several rows is a curve's name, and no setting
    for heading, cells in labels:
        marked = [
            heading.kind == "codec" and counts[key] == 1 and bool(_MARKED["setting"].search(cell))
            for key, cell in zip(keys, cells, strict=True)
        ]
        if sum(marked) > 1:
            for kind, pattern in _MARKED.items():
                matches = [m and pattern.search(c) for m, c in zip(marked, cells, strict=True)]
                cells = [_without(m) if m else c for m, c in zip(matches, cells, strict=True)]
                if kind not in kinds:
                    found.append(
                        (replace(heading, kind=kind), [m[1] if m else "" for m in matches])
                    )
            # CompressAI's curves go on with a larger model from some rate up.
            if len({*map(_stem, cells)}) == 1 < len({*cells}) and not _overlap(cells, rates):
                cells = [""] * len(cells)
        found.append((heading, cells))
    return found


def _without(found: re.Match[str]) -> str:
    return (found.string[: found.start()] + found.string[found.end() :]).strip(" _-=,")


def _as_names(heading: Heading, cells: list[str], rates: list[float], where: str) -> Label:
    """Read a column with a name for each point, such as `run1` or `wide_1`, as its curve's."""
    if heading.kind != "codec" or not len({*cells}) == len(cells) > 1:
        return heading, cells
    numbers = [list(_NUMBER.finditer(cell))[-4:] for cell in cells]
    without = ([*map(_without, matches)] for matches in zip(*map(reversed, numbers), strict=False))
    names = min(without, key=lambda each: len({*each}), default=cells)
    if len({*names}) == 1:  # `run1` to `run8` may be of several curves, and bare numbers may not
        return replace(heading, kind="other" if names[0] else "setting"), cells
    are_alike = len({*map(_stem, cells)}) == 1
    if min(Counter(names).values()) > 1 and (not are_alike or _overlap(names, rates)):
        return heading, names
    if are_alike:
        return replace(heading, kind="other"), cells
    warn(
        f"{where}: each row has its own `{heading.text}`, so each is a curve of one point. If they "
        f"are one curve, add --columns '{heading.text}={SKIP}'"
    )
    return heading, cells


def _with_names_found(labels: list[Label], rates: list[float]) -> list[Label]:
    """Take the columns of words that repeat for the curves' names, whatever their headings.

    Where each point has its own setting, words that only divide the rates are remarks.
    """
    is_one = len({*_joined(labels, ("setting",), len(rates))}) == len(rates)

    def are_names(cells: list[str]) -> bool:
        repeat = all(map(_stem, cells)) and 1 < len({*cells}) <= len(cells) / 2
        return repeat and (not is_one or _overlap(cells, rates))

    return [
        (replace(h, kind="codec") if h.kind == "other" and are_names(c) else h, c)
        for h, c in labels
    ]


def _seeds(seeds: list[str], settings: list[str], rates: list[float]) -> list[str]:
    """Return the seed of each of a codec's points, or none if no point was trained twice."""
    seeds = ["" if is_blank(seed) else seed for seed in filled(seeds)]
    if len({*seeds}) == 1:
        return seeds
    if not all(settings):
        is_one = max(rates) > 1.5 * min(rates) and not _overlap(seeds, rates)
        return [""] * len(seeds) if is_one else seeds
    if len({*settings}) == len(settings):
        return [""] * len(seeds)
    if len({*seeds}) < len(seeds):
        return seeds
    # Each run drew its own seed, so the first runs of all settings count as one seed, and so on.
    turns = defaultdict[str, Iterator[int]](lambda: itertools.count(1))
    return [str(next(turns[setting])) for setting in settings]


def _check_others(others: list[Label], settings: list[str], rates: list[float], where: str) -> None:
    """Refuse rows that a column of no known meaning divides into what look like several curves."""
    least = 2 if all(settings) and len({*settings}) < len(settings) else 3
    for heading, cells in others:
        if min(Counter(cells).values()) >= least and _overlap(cells, rates):
            name = shlex.quote(heading.text)
            raise InputError(
                f"{where} may hold a curve for each `{heading.text}`. If so, add --columns "
                f"{name}=codec, and otherwise --columns {name}={SKIP}."
            )


def _check_one(settings: list[str], rates: list[float], where: str) -> None:
    """Refuse rows that look like several curves, though no column tells them apart."""
    is_distinct = all(settings) and len({*settings}) == len(settings)
    if is_distinct and _follow(rates, settings):
        return
    cure = "Name the column that tells them apart, as in --columns N=codec"
    if all(settings) and not is_distinct:
        raise InputError(f"{where} has one setting on several rows, so several curves. {cure}.")
    for order in (rates, rates[::-1]):
        drops = itertools.accumulate(after < before for before, after in itertools.pairwise(order))
        runs = [0, *drops]
        if min(Counter(runs).values()) > 2 and _overlap(runs, order):
            raise InputError(
                f"{where}: its rates start again, so it seems to hold several curves. {cure}. If "
                "it is one curve, sort it by rate."
            )


def _follow(rates: list[float], settings: list[str]) -> bool:
    """Return whether the rates rise or fall with their settings, in whatever order they stand."""
    values = [[float(each) for each in _NUMBER.findall(text)] for text in settings]
    ordered = [rate for _, rate in sorted(zip(values, rates, strict=True))]
    return sorted(rates) in (ordered, ordered[::-1])


def _picked(values: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [values[place] for place in places]


def _groups(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """Return the places at which each key stands."""
    found = defaultdict(list)
    for place, key in enumerate(keys):
        found[key].append(place)
    return found


def _overlap(keys: Sequence[Hashable], rates: Sequence[float]) -> bool:
    """Return whether the points of two keys share a range of rates, unlike parts of one curve."""
    groups = ([rates[n] for n in places] for places in _groups(keys).values())
    spans = sorted((min(each), max(each)) for each in groups)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))


def _stem(text: str) -> str:
    return re.sub(r"[\W\d_]+|(?<=\d)e(?=[-+\d])", "", text.lower())
