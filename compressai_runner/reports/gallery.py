"""The best and worst images, and zoomed crops of each curve at the nearest rates."""

import math
from dataclasses import dataclass, field
from typing import Any

from compressai_runner.curves.result import Curve, RatePoint, in_decibels, metric_title
from compressai_runner.reports.pixels import Pixels, Unavailable, crops_of
from compressai_runner.reports.sections import Section

SHOWN = 3


@dataclass(frozen=True)
class Tile:
    """`picture` is a data URL. `image` is a key of a rate point's rows."""

    title: str
    caption: str
    picture: str | None
    image: str = ""


@dataclass(frozen=True)
class Ranking:
    title: str
    best: list[Tile]
    worst: list[Tile]


@dataclass(frozen=True)
class Strip:
    title: str
    tiles: list[Tile]


@dataclass
class Gallery:
    rankings: list[Ranking] = field(default_factory=list)
    strips: list[Strip] = field(default_factory=list)
    #: What is left out, and why.
    notes: list[str] = field(default_factory=list)


def build_gallery(section: Section, crops: bool, run_code: bool) -> Gallery:
    gallery, pixels = Gallery(), Pixels(section.curves, run_code)
    subjects = [c for c in section.tests or section.anchors if all(p.rows for p in c.points)]
    rankings = (_ranking(section, curve, pixels) for curve in subjects if section.metrics)
    gallery.rankings = [ranking for ranking in rankings if ranking.best]
    if not crops:
        gallery.notes = ["No crops: they were turned off."]
    elif not gallery.rankings:
        gallery.notes = [f"No crops: these results have no rows for single {section.images.noun}s."]
    else:
        first = gallery.rankings[0]
        for tile in [*first.best[:1], *first.worst[:1]]:
            try:
                gallery.strips.append(_strip(section, tile.image, pixels, gallery.notes))
            except Unavailable as reason:
                gallery.notes.append(f"No crops of {tile.title}: {reason}")
        gallery.notes = list(dict.fromkeys(gallery.notes))
    return gallery


def _ranking(section: Section, curve: Curve, pixels: Pixels) -> Ranking:
    """By each image's BD-rate where there is one, else by its quality at the middle rate."""
    metric, found = section.metrics[0], section.main_figure(curve)
    middle = curve.by_rate[len(curve.points) // 2]
    if found and found.per_image:
        basis = f"by BD-rate against {found.names[0]}"
        rates = {k: found.per_image.get(row["name"]) for k, row in middle.rows.items()}
        scored = [(rate, k, f"{rate:+.2f}%") for k, rate in rates.items() if rate is not None]
    else:
        basis = f"by {metric_title(metric)} at {_caption(curve, middle.means, None)}"
        rows = [(k, row) for k, row in middle.rows.items() if metric in row and in_decibels(metric)]
        scored = [(-row[metric], k, _caption(curve, row, metric)) for k, row in rows]
    scored.sort()

    def tile(image: str, caption: str) -> Tile:
        return Tile(middle.rows[image]["name"], caption, pixels.thumbnail(image), image)

    best = min(SHOWN, -(-len(scored) // 2))
    ends = scored[:best], scored[best:][::-1][:SHOWN]
    return Ranking(f"{curve.label}, {basis}", *([tile(*s[1:]) for s in end] for end in ends))


def _strip(section: Section, image: str, pixels: Pixels, notes: list[str]) -> Strip:
    original = pixels.original(image)
    offers = [
        (curve, [p for p in curve.points if p.source and p.rows.get(image, {}).get("bpp", 0) > 0])
        for curve in section.curves
    ]
    notes += [f"{c.label} has no crops: it names no codec to run." for c, ps in offers if not ps]
    decoded, tiles = [], [("Original", "")]
    for curve, point in _nearest([offer for offer in offers if offer[1]], image):
        try:
            decoded.append(pixels.decoded(point, image))
            tiles.append((curve.label, _caption(curve, point.rows[image], section.metrics[0])))
        except Unavailable as reason:
            notes.append(f"{curve.label} has no crops: {reason}")
    if not decoded:
        raise Unavailable("no curve could be decoded.")
    place, pictures = crops_of(original, decoded)
    shown = [Tile(*words, picture) for words, picture in zip(tiles, pictures, strict=True)]
    frame = "" if (number := pixels.frame(image)) is None else f", frame {number + 1}"
    return Strip(f"{pixels.rows[image]['name']}{frame}, {place}", shown)


def _nearest(
    offers: list[tuple[Curve, list[RatePoint]]], image: str
) -> list[tuple[Curve, RatePoint]]:
    """One point of each curve, around the rate of the first curve that the others match best."""

    def gap(point: RatePoint, rate: float) -> float:
        return abs(math.log(point.rows[image]["bpp"] / rate))

    def misfit(rate: float) -> float:
        return sum(min(gap(point, rate) for point in points) for _, points in offers)

    if not offers:
        return []
    rate = min(sorted(point.rows[image]["bpp"] for point in offers[0][1]), key=misfit)
    return [(curve, min(points, key=lambda point: gap(point, rate))) for curve, points in offers]


def _caption(curve: Curve, values: dict[str, Any], metric: str | None) -> str:
    key = curve.rate_key
    unit = ("bpp" if key == "bpp" else "kbit/s") + " (estimate)" * (curve.rate == "estimate")
    parts = [f"{values[key]:.3f} {unit}"] if key in values else []
    if metric in values:
        parts.append(f"{values[metric]:.2f}" + " dB" * in_decibels(metric))
    return ", ".join(parts)
