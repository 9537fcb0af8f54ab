"""Makes curves of rows by their labels, and refuses rows that look like more than their labels say.

The figures may lead to a refusal, but they never split, join or drop a row.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.read.headings import SKIP, Heading, flag
from compressai_runner.curves.read.numbers import is_blank, is_number, number
from compressai_runner.curves.result.measures import is_quality
from compressai_runner.support.errors import InputError

_KINDS = ("codec", "set", "seed", "image", "setting")


@dataclass(frozen=True)
class Row:
    """One row's figures, and its labels of each kind. `others` has those of no known meaning."""

    place: str
    values: dict[str, float]
    others: dict[str, str]
    codec: str
    set: str
    seed: str
    image: str
    setting: str
    #: The number of images of which we took the mean, if the file has a row for each.
    count: int | None = None

    @classmethod
    def of(cls, place: str, values: dict[str, float], labels: list[tuple[Heading, str]]) -> "Row":
        """Build a row from its text under each heading that is no measure's."""
        codec, images, seed, image, setting = (
            " ".join(dict.fromkeys(text for h, text in labels if h.kind == kind and text))
            for kind in _KINDS
        )
        others = {heading.text: text for heading, text in labels if heading.kind == "other"}
        return cls(place, values, others, codec, images, seed, image, setting)

    @property
    def rate(self) -> float:
        return self.values.get("bpp") or self.values["bitrate"]


def stacks(rows: list[Row], path: Path) -> Iterator[list[Row]]:
    """Yield the points of each curve that these rows make."""
    for own in grouped(rows, lambda row: (row.codec, row.set)).values():
        own = _unmerged(own)
        if any(row.image for row in own):
            own = _means(own, path)
        own = list({(*row.values.items(), row.seed): row for row in own}.values())
        _check_others(own, path)
        for points in _by_seed(own, path):
            _check_one(points, path)
            yield points


def filled(texts: Sequence[str]) -> list[str]:
    """Return texts in which each empty one repeats the last, as merged cells do."""
    found = [""]
    for text in texts:
        found.append(text or found[-1])
    return found[1:]


def _unmerged(rows: list[Row]) -> list[Row]:
    """Repeat a codec's seeds and images where they are empty, and the settings that they share."""
    seeds, images = filled([row.seed for row in rows]), filled([row.image for row in rows])
    settings = [row.setting for row in rows]
    if len({*seeds}) > 1 or len({*images}) > 1:
        settings = filled(settings)
    return [
        replace(row, seed="" if is_blank(seed) else seed, image=image, setting=setting)
        for row, seed, image, setting in zip(rows, seeds, images, settings, strict=True)
    ]


def _means(rows: list[Row], path: Path) -> list[Row]:
    """Average each setting's rows, which must be one for each of the images."""
    images = {row.image for row in rows}
    if len(images) == 1:
        return [replace(row, count=1) for row in rows]
    if not all(row.setting for row in rows):
        raise InputError(
            f"{path} has a row for each image, and does not say which rows make one point. Name "
            f"the column of the lambda or QP, as in {flag('HEADING', 'setting')}, or give the "
            "means."
        )
    found = []
    for own in grouped(rows, lambda row: (row.seed, row.setting)).values():
        counts = Counter(row.image for row in own)
        if odd := min((image for image in images if counts[image] != 1), default=None):
            cure = f"Name the column that tells curves apart, as in {flag('HEADING', 'codec')}"
            raise InputError(
                f"{path} has {counts[odd]} rows for {odd} at the setting {own[0].setting}. Each "
                f"point is a mean over the same images. {cure if counts[odd] else 'Add that row'}."
            )
        names = [name for name in own[0].values if all(name in row.values for row in own)]
        means = {name: fmean(row.values[name] for row in own) for name in names}
        found.append(replace(own[0], values=means, count=len(images)))
    return found


def _by_seed(rows: list[Row], path: Path) -> list[list[Row]]:
    """Split a codec's points by their seed, unless no point was trained twice."""
    groups = list(grouped(rows, lambda row: row.seed).values())
    if len(groups) == 1:
        return groups
    if all(row.setting for row in rows) and len({row.setting for row in rows}) == len(rows):
        return [[replace(row, seed="") for row in rows]]
    rates = [row.rate for row in rows]
    if len(groups) == len(rows) and max(rates) > 1.5 * min(rates):
        raise InputError(
            f"{path} has another seed on each row, at different rates. Give the points of each "
            f"curve one seed or, if all rows are one curve, add {flag('seed', SKIP)}."
        )
    return groups


def _check_others(rows: list[Row], path: Path) -> None:
    """Refuse rows that a column of no known meaning divides into what may be several curves."""
    for heading in rows[0].others:
        texts = filled([row.others[heading] for row in rows])
        groups = defaultdict(list)
        for row, text in zip(rows, texts, strict=True):
            if text:
                groups[text].append(row)
        if not 1 < len(groups) < sum(map(len, groups.values())):
            continue
        are_names = not any(map(is_number, groups)) and not _numbers_of(rows)
        if are_names or (min(map(len, groups.values())) > 1 and _overlap([*groups.values()])):
            raise InputError(
                f"{path} may hold a curve for each `{heading}`. Add {flag(heading, 'KIND')}, where "
                f"KIND is codec, dataset, seed, image or setting, or {SKIP} for a mere remark."
            )


def _check_one(rows: list[Row], path: Path) -> None:
    """Refuse rows that do not look like one curve, though no label tells them apart."""
    rates, numbers = [row.rate for row in rows], _numbers_of(rows)
    if numbers and _is_ordered([rate for _, rate in sorted(zip(numbers, rates, strict=True))]):
        return
    name = next((name for name in rows[0].values if is_quality(name)), None)
    pairs = [(row.rate, row.values[name]) for row in rows if name in row.values]
    settings = [row.setting for row in rows if row.setting]
    if len({*settings}) < len(settings):
        doubt = "a setting stands on several rows"
    elif not numbers and (summary := _summary_in(pairs)):
        doubt = f"{summary} of the others"
    elif _start_again(rows) or _start_again(rows[::-1]):
        doubt = "its rates start again"
    elif not (numbers or _is_ordered(rates) or _is_ordered([q for _, q in sorted(pairs)])):
        doubt = "its quality does not follow its rate"
    else:
        return
    raise InputError(
        f"{path} does not look like one curve from {rows[0].place} on: {doubt}. Remove any row "
        "that sums up others. Several curves need a column `codec`, and single images a column "
        "`image`. If it is one curve of means, number its points by rate in a column `setting`."
    )


def _summary_in(pairs: list[tuple[float, float]]) -> str | None:
    """Say which point is the sum of the others, or is out of order and their mean."""
    shares = {"sum": 2}
    if not _is_ordered([rate for rate, _ in pairs]):
        shares["mean"] = len(pairs)
    rates, qualities = sum(rate for rate, _ in pairs), sum(quality for _, quality in pairs)
    for (rate, quality), (word, share) in itertools.product(pairs, shares.items()):
        fits = math.isclose(rate * share, rates, rel_tol=0.02)
        if len(pairs) > 3 and fits and math.isclose(quality * share, qualities, rel_tol=0.002):
            return f"the point at the rate {rate:g} is the {word}"
    return None


def _start_again(rows: list[Row]) -> bool:
    """Return whether the rates rise through the same range several times."""
    runs = [rows[:1]]
    for last, row in itertools.pairwise(rows):
        if row.rate < last.rate:
            runs.append([])
        runs[-1].append(row)
    return min(map(len, runs)) > 2 and _overlap(runs)


def _numbers_of(rows: list[Row]) -> list[list[float]]:
    """Return the rows' settings if they are numbers and all differ, or else nothing."""
    texts = [row.setting.split() for row in rows]
    if len({row.setting for row in rows}) < len(rows) or not all(texts):
        return []
    if not all(is_number(text) for each in texts for text in each):
        return []
    return [[number(text, ".") or 0 for text in each] for each in texts]


def _is_ordered(values: list[float]) -> bool:
    return sorted(values) in (values, values[::-1])


def _overlap(groups: list[list[Row]]) -> bool:
    """Return whether two groups share a range of rates, unlike the parts of one curve."""
    spans = sorted((min(r.rate for r in rows), max(r.rate for r in rows)) for rows in groups)
    return any(start < end for (_, end), (start, _) in itertools.pairwise(spans))
