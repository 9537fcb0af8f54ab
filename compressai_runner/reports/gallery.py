"""Picks the best and worst images, and makes zoomed crops of each curve at similar rates."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from compressai_runner.curves.compare.bdrate import BdRate
from compressai_runner.curves.result.measures import RATE_UNITS, Measure
from compressai_runner.curves.result.result import RatePoint, Result
from compressai_runner.reports.pixels import Pixels, Unavailable, crops_of
from compressai_runner.reports.sections import Section
from compressai_runner.support.errors import UntrustedCode

SHOWN = 3
# Of the images that have no BD-rate, this many get a picture, and this many a line.
_MAX_PICTURES, _MAX_LISTED = 6, 100
# From here on, a crop's caption points out that its rate is not the first curve's.
_NOTABLE_GAP = 0.02


@dataclass(frozen=True)
class Tile:
    """A captioned picture. `picture` is a data URL, and `image` a key of `RatePoint.by_image`."""

    title: str
    caption: str
    picture: str | None
    image: str = ""
    #: What the reader must not miss, such as that its rate is another.
    warning: str = ""


@dataclass(frozen=True)
class Ranking:
    """The best and the worst images of one curve."""

    title: str
    best: list[Tile]
    worst: list[Tile]
    #: The images that have no BD-rate, each with the reason as its caption, and how many more do.
    unranked: list[Tile]
    more: int


@dataclass
class Gallery:
    """The pictures of one section of the report."""

    rankings: list[Ranking] = field(default_factory=list)
    #: A title, why the image was chosen, and one crop of it in the original and from each curve.
    strips: list[tuple[str, str, list[Tile]]] = field(default_factory=list)
    #: What is left out, and why.
    notes: list[str] = field(default_factory=list)
    #: Those of the notes that the user can act on, by allowing a run's code.
    warnings: list[str] = field(default_factory=list)


def build_gallery(section: Section, crops: bool, run_code: bool) -> Gallery:
    """Rank each curve's images. With `crops`, also crop the first curve's best and worst one."""
    gallery, pixels = Gallery(), Pixels(section.curves, run_code)
    subjects = [c for c in section.tests or section.anchors if all(p.by_image for p in c.points)]
    rankings = (_ranking(section, curve, pixels) for curve in subjects if section.metrics)
    gallery.rankings = [ranking for ranking in rankings if ranking.best or ranking.unranked]
    if not crops:
        gallery.notes = ["No crops: they were turned off."]
    elif not gallery.rankings:
        gallery.notes = [f"No crops: these results have no rows for single {section.images.noun}s."]
    else:
        first = gallery.rankings[0]
        chosen = [("Best", tile) for tile in first.best[:1]]
        chosen += [("Worst", tile) for tile in first.worst[:1]]
        chosen += [("Unranked", tile) for tile in first.unranked[: 2 - len(chosen)]]
        for rank, tile in chosen:
            try:
                title, tiles = _strip(section, tile.image, pixels, gallery)
                gallery.strips.append((title, f"{rank} for {first.title}", tiles))
            except Unavailable as reason:
                gallery.notes.append(f"No crops of {tile.title}: {reason}")
        gallery.notes = list(dict.fromkeys(gallery.notes))
    if pixels.note:
        gallery.notes.append(f"{pixels.note} of each original, in all pictures.")
    return gallery


def _closest_comparison(section: Section, curve: Result) -> BdRate | None:
    """Return the BD-rate that ranks most images, against the nearest anchor, in whatever order."""
    own = (c for c in section.comparisons if c.test is curve and c.metric == section.metrics[0])
    found = (each.outcome for each in own if isinstance(each.outcome, BdRate))
    return min(found, key=lambda f: (-len(f.per_image), abs(f.rate), f.names), default=None)


def _ranking(section: Section, curve: Result, pixels: Pixels) -> Ranking:
    """Rank images by their own BD-rates if there are any, else by quality at the middle rate."""
    measure, found = section.measure(section.metrics[0]), _closest_comparison(section, curve)
    middle = curve.by_rate[len(curve.points) // 2]
    if found and found.per_image:
        basis = f"by BD-rate against {found.names[0]}"
        rates = {k: found.per_image.get(row["name"]) for k, row in middle.by_image.items()}
        scored = [(rate, k, f"{rate:+.2f}%") for k, rate in rates.items() if rate is not None]
    else:
        basis = f"by {measure.title} at {_caption(curve, middle.means, None)}"
        name, sign = measure.name, measure.sign
        rows = [(k, row) for k, row in middle.by_image.items() if name in row and sign]
        scored = [(-sign * row[name], k, _caption(curve, row, measure)) for k, row in rows]
    scored.sort()

    def tile(image: str, caption: str) -> Tile:
        return Tile(middle.by_image[image]["name"], caption, pixels.thumbnail(image), image)

    best = min(SHOWN, -(-len(scored) // 2))
    ends = scored[:best], scored[best:][::-1][:SHOWN]
    reasons = found.left_out if found else {}
    without = [(k, row["name"]) for k, row in middle.by_image.items() if row["name"] in reasons]
    unranked = [
        tile(k, reasons[name]) if n < _MAX_PICTURES else Tile(name, reasons[name], None)
        for n, (k, name) in enumerate(without[:_MAX_LISTED])
    ]
    best_tiles, worst_tiles = ([tile(*each[1:]) for each in end] for end in ends)
    title, more = f"{curve.label}, {basis}", len(without) - len(unranked)
    return Ranking(title, best_tiles, worst_tiles, unranked, more)


def _strip(
    section: Section, image: str, pixels: Pixels, gallery: Gallery
) -> tuple[str, list[Tile]]:
    """Code one image with each curve, and return a title and the crops. `gallery` gets notes."""
    (title, original), offers = pixels.original(image), []
    for curve in section.curves:
        shown = curve.by_seed[0]  # a mean over seeds has no pixels
        having = (p for p in shown.points if p.by_image.get(image, {}).get("bpp", 0) > 0)
        if points := [point for point in having if point.source]:
            offers.append((curve, points))
        else:
            gallery.notes.append(f"{curve.label} has no crops: only its figures are known.")
    decoded, tiles, measure = [], [Tile("Original", "", None)], section.measure(section.metrics[0])
    rate = None  # the first curve's, which the others are matched to
    for curve, point in _nearest(offers, image):
        try:
            picture, row = pixels.decoded(curve, point, image, rate, measure.name)
        except Unavailable as reason:
            gallery.notes.append(f"{curve.label} has no crops: {reason}")
            if isinstance(reason.__cause__, UntrustedCode):
                gallery.warnings.append(gallery.notes[-1])
            continue
        rate, said = rate or row["bpp"], ""
        if abs(gap := row["bpp"] / rate - 1) >= _NOTABLE_GAP:
            said = f"{abs(gap):.0%} {'more' if gap > 0 else 'fewer'} bits than {tiles[1].title}"
        tiles.append(Tile(curve.label, _caption(curve, row, measure), None, warning=said))
        decoded.append(picture)
    if not decoded:
        raise Unavailable("no curve could be decoded.")
    place, pictures = crops_of(original, decoded)
    tiles = [replace(tile, picture=url) for tile, url in zip(tiles, pictures, strict=True)]
    return f"{title}, {place}", tiles


def _nearest(
    offers: list[tuple[Result, list[RatePoint]]], image: str
) -> list[tuple[Result, RatePoint]]:
    """Pick a point of each curve, near that rate of the first curve which the others match best."""
    from compressai_runner.codecs.sources import is_standard

    def gap(point: RatePoint, rate: float) -> float:
        return abs(math.log(point.by_image[image]["bpp"] / rate))

    def misfit(curve: Result, points: list[RatePoint], rate: float) -> float:
        rates = [point.by_image[image]["bpp"] for point in points]
        can_match = not curve.images.clips and is_standard(str(points[0].source))
        is_within = min(rates) <= rate <= max(rates)
        return 0 if can_match and is_within else min(gap(point, rate) for point in points)

    if not offers:
        return []
    # Of equal fits the lowest rate wins, since codecs differ most visibly there.
    rates = sorted(point.by_image[image]["bpp"] for point in offers[0][1])
    rate = min(rates, key=lambda rate: sum(misfit(*offer, rate) for offer in offers))
    return [(curve, min(points, key=lambda point: gap(point, rate))) for curve, points in offers]


def _caption(curve: Result, values: dict[str, Any], measure: Measure | None) -> str:
    key = curve.rate_key
    unit = f"{RATE_UNITS[key]} (estimate)" if curve.rate == "estimate" else RATE_UNITS[key]
    parts = [f"{values[key]:.3f} {unit}"] if key in values else []
    if measure and measure.name in values:
        parts.append(f"{values[measure.name]:.2f} {measure.unit}".rstrip())
    return ", ".join(parts)
