"""Keeps exact and blank frames and images out of mean PSNRs, and counts them.

An exact picture has no finite PSNR, and any cap would lift the mean. A blank one, whose original
has one colour, is exact for one codec and nearly so for the next, so it is left out for them all.

A part is a frame's scores, or an image's or a clip's row. Its `left_out` has, for each PSNR, how
many of its pictures do not count. Parts may come from a file, so any value may have any type.
"""

import re
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.result.measures import (
    MAX_DB,
    Measure,
    NoBdRate,
    numbers_in,
    standard_name,
)
from compressai_runner.curves.result.result import RatePoint, Result, Row
from compressai_runner.support.console import listed, plural

PLANES = ("psnr-y", "psnr-u", "psnr-v")
_LUMA_WEIGHTS = {"psnr-yuv": 4, "psnr-yuv-611": 6}
_PSNR = re.compile(r"psnr(-rgb|-[yuv]|-band-\d+)?")


def marked(scores: Row, blank: Collection[str] = ()) -> Row:
    """Return a frame's or an image's scores with `left_out`, if a PSNR is exact or in `blank`."""
    psnrs = {key: value for key, value in numbers_in(scores).items() if _PSNR.fullmatch(key)}
    keys = [key for key, value in psnrs.items() if value >= MAX_DB or key in blank]
    return scores | {"left_out": dict.fromkeys(keys, 1)} if keys else scores


def tally(parts: Sequence[Row]) -> dict[str, Any]:
    """Return the `left_out` of all these parts together under that key, or {} if it is empty."""
    counts = sum((Counter(_left_out(part)) for part in parts), Counter[str]())
    return {"left_out": dict(counts)} if counts else {}


def psnr_means(parts: Sequence[Row]) -> dict[str, float | None]:
    """Average each PSNR over the parts that count for it or, if none does, over them all."""
    found: dict[str, float | None] = {}
    numbers = [numbers_in(part) for part in parts]
    for key in filter(_PSNR.fullmatch, parts[0]):
        pairs = zip(parts, numbers, strict=True)
        values = [own[key] for part, own in pairs if key in own and _counts(part, key)]
        # The chroma of gray video has no PSNR, or the cap would lift that of YUV.
        is_gray = key in PLANES[1:] and any(_counts(part, "psnr-y") for part in parts)
        if not (values or is_gray):
            values = [own[key] for own in numbers if key in own]
        found[key] = statistics.fmean(values) if values else None
    return found | yuv_psnrs(found)


def yuv_psnrs(scores: Mapping[str, Any]) -> dict[str, float | None]:
    """Return both weighted means of the planes' PSNRs, or {} if the scores are not of planes."""
    if not scores.keys() >= {*PLANES}:
        return {}
    y, u, v = map(scores.get, PLANES)
    if y is None or u is None or v is None:
        return dict.fromkeys(_LUMA_WEIGHTS)
    return {key: (n * y + u + v) / (n + 2) for key, n in _LUMA_WEIGHTS.items()}


def is_in_mean(row: Row, rate: str, metric: str) -> bool:
    """Return whether a row has this rate and this metric, and counts in the metric's mean."""
    return rate in row and metric in row and _counts(row, metric)


def migrated(point: RatePoint) -> RatePoint:
    """Return a stored point without the exact pictures that earlier releases had in its means."""
    if any("left_out" in row for row in point.rows):
        return point
    rows = [_migrated_row(row) for row in point.rows]
    if not (counted := tally(rows)):
        return point
    scores, settings = {**point.scores, **psnr_means(rows)}, {**point.settings, **counted}
    return replace(point, scores=scores, rows=rows, settings=settings)


def note(curve: Result) -> str:
    """Say how many pictures a curve's mean PSNRs leave out. It is empty if there are none."""
    points = curve.points_of_seeds
    tallies = [_left_out(tally(point.rows)) for point in points]
    total = sum(map(_size, points[0].rows))
    pictures = plural(total, "frame" if curve.images.noun == "clip" else "image")
    keys = dict.fromkeys(key for each in tallies for key in each)
    found = {key: [each.get(key, 0) for each in tallies] for key in keys}
    sentences = []
    for (least, most), own in grouped(keys, lambda key: (min(found[key]), max(found[key]))).items():
        amount = f"{most:,}" if least == most else f"up to {most:,}"
        verb = "is" if most == 1 else "are"
        effect = " in" if least == total else f", and {verb} left out of the mean"
        said = f"{amount} of {pictures} {verb} exact or blank{effect}"
        sentences.append(f"{curve.name}: {said} {listed([Measure(key).title for key in own])}.")
    return " ".join(sentences)


def check_same_pictures(curves: Sequence[Result], measure: Measure) -> None:
    """Raise NoBdRate unless the PSNRs that a comparison rests on are means of the same pictures."""
    metric = measure.name
    top = min(max(quality for _, quality in curve.pairs(metric)) for curve in curves)
    points = [(c.name, p) for c in curves for p in _up_to(c, metric, top) if p.rows]
    first: dict[tuple[str, int, str], tuple[bool, str]] = {}
    for name, point in points:
        where = f"{name} at {point.means['bpp']:.4g} bpp"
        if not any(_counts(row, metric) for row in point.rows):
            raise NoBdRate(f"{where} has only exact or blank pictures. Leave that rate point out.")
        for row in point.rows:
            for place, is_counted in _pictures(row, metric):
                was_counted, other = first.setdefault(place, (is_counted, where))
                if was_counted != is_counted:
                    lacking, having = (other, where) if is_counted else (where, other)
                    raise NoBdRate(
                        f"the mean {measure.title} of {lacking} leaves out an exact or blank "
                        f"picture in {row['name']}, and that of {having} does not. If a result is "
                        "of an earlier release, evaluate it again. Otherwise leave out that file "
                        "or rate point, or compare in another metric."
                    )


def _pictures(row: Row, metric: str) -> Iterator[tuple[tuple[str, int, str], bool]]:
    """Yield each frame and plane of a row, as other results name it too, and whether it counts."""
    for number, picture in enumerate(row.get("frames") or [row]):
        for key in _keys_of(metric):
            yield (row.get("digest") or row["name"], number, key), _counts(picture, key)


def _up_to(curve: Result, metric: str, top: float) -> list[RatePoint]:
    """Return the points of each seed up to the first that reaches `top`. Others hardly matter."""
    last = min(quality for _, quality in curve.pairs(metric) if quality >= top)
    places = [n for n, p in enumerate(curve.points) if p.means.get(metric, last + 1) <= last]
    return [each.points[n] for each in curve.by_seed for n in places]


def _migrated_row(row: Row) -> Row:
    if not row.get("frames"):
        return marked(row)
    frames = [marked(frame) for frame in row["frames"]]
    counted = tally(frames)
    return row | psnr_means(frames) | counted | {"frames": frames} if counted else row


def _counts(part: Row, metric: str) -> bool:
    """Return whether a part has a picture that counts in a metric's mean."""
    left_out = _left_out(part).items()
    sums = (sum(n for k, n in left_out if key in (k, standard_name(k))) for key in _keys_of(metric))
    return all(count < _size(part) for count in sums)


def _keys_of(metric: str) -> Sequence[str]:
    return PLANES if metric in _LUMA_WEIGHTS else [metric]


def _left_out(part: Mapping[str, Any]) -> dict[str, int]:
    found = part.get("left_out")
    return {k: n for k, n in found.items() if type(n) is int} if isinstance(found, dict) else {}


def _size(part: Row) -> int:
    return len(part.get("frames") or [part])
