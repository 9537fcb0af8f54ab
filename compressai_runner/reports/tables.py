"""Builds a section's tables as data, which the page and `formats.py` then write out."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compressai_runner.config.difference import as_typed, distinctions
from compressai_runner.curves.bdrate import BdRate
from compressai_runner.curves.measures import RATE_TITLES
from compressai_runner.curves.result import RATES, RatePoint, Result
from compressai_runner.curves.runs import shared_settings
from compressai_runner.curves.video_settings import described_settings
from compressai_runner.reports.sections import Section

Cell = str | float | tuple[float, float] | None

# A cost's key in a result: its title, its format, and the unit that it is shown in.
COSTS = {
    "parameters": ("Parameters (M)", ".3f", 1e6),
    "kmacs_encoder": ("Encoder (kMACs/pixel)", ".1f", 1),
    "kmacs_decoder": ("Decoder (kMACs/pixel)", ".1f", 1),
    "peak_memory_bytes": ("Peak memory (MiB)", ".0f", 2**20),
    "encoding_time": ("Encoding (ms)", ".1f", 1e-3),
    "decoding_time": ("Decoding (ms)", ".1f", 1e-3),
}


@dataclass(frozen=True)
class Column:
    """A table's column. `spec` is the format of its numbers, and is empty if it holds text."""

    title: str
    spec: str = ""

    def show(self, cell: Cell) -> str:
        """Format a cell as text. A pair becomes a range, and None an empty string."""
        if isinstance(cell, tuple):
            return " to ".join(map(self.show, cell))
        return "" if cell is None else format(cell, self.spec)


BD_RATE = Column("BD-rate (%)", "+.2f")


@dataclass(frozen=True)
class Table:
    """A table's content. `name` goes into its files' names, and `title` is shown."""

    name: str
    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    notes: list[str]


def _table(
    name: str, title: str, columns: list[Column], rows: list[list[Any]], notes: Sequence[str] = ()
) -> Table:
    """Make a table, and drop its empty columns other than the BD-rate's."""
    rows = [row + [None] * (len(columns) - len(row)) for row in rows]
    kept = [n for n, c in enumerate(columns) if c is BD_RATE or any(r[n] is not None for r in rows)]
    rows = [[row[n] for n in kept] for row in rows]
    return Table(name, title, [columns[n] for n in kept], rows, list(dict.fromkeys(notes)))


def bd_rates(section: Section, metric: str) -> Table:
    """Tabulate each curve's BD-rate against each anchor, in one metric."""
    measure, noun = section.measure(metric), section.images.noun
    columns = [
        *(Column("Curve"), Column("Anchor"), BD_RATE),
        *(Column(measure.heading("BD-{}"), "+.3f"), Column(f"Per-{noun} mean (%)", "+.2f")),
        *(Column("Its 95% interval", "+.2f"), Column(f"{noun.title()}s", "d")),
        *(Column(measure.heading("{} range"), ".2f"), Column("Points"), Column("Method")),
    ]
    rows: list[list[Any]] = []
    notes = []
    for each in (each for each in section.comparisons if each.metric == metric):
        found = each.outcome
        rows.append([each.test.label, each.anchor.label])
        if not isinstance(found, BdRate):
            notes.append(found)
            continue
        rows[-1] += [found.rate, found.quality, found.per_image_mean, found.confidence]
        rows[-1] += [len(found.per_image) or None, found.interval]
        rows[-1] += [f"{found.points[1]} and {found.points[0]}", found.method]
        notes += [note for note in found.notes if note not in section.notes]
    return _table(f"bd-rate-{metric}", f"BD-rate in {measure.title}", columns, rows, notes)


def cost(curve: Result, key: str) -> float | None:
    """Return a cost's mean over the curve's points, in the unit of `COSTS`, or None if unknown."""
    values = [(point.means | point.complexity).get(key) for point in curve.points]
    known = [value for value in values if value is not None]
    return statistics.fmean(known) / COSTS[key][2] if known else None


def complexity(section: Section) -> Table:
    """Tabulate each curve's parameters, operations, memory and coding times."""
    of_costs = [Column(title, spec) for title, spec, _ in COSTS.values()]
    columns = [Column("Curve"), *of_costs, Column("Device")]
    rows: list[list[Any]] = []
    for curve in section.curves:
        costs = [cost(curve, key) for key in COSTS]
        if any(value is not None for value in costs):
            devices = sorted({p.settings.get("device") or "not stated" for p in curve.points})
            rows.append([curve.label, *costs, ", ".join(devices)])
    timed = "frame" if section.images.noun == "clip" else "image"
    note = f"Means over each curve's points. Times are for one {timed}, and compare only on one "
    note += "machine."
    coders = [f"{c.label} was timed with {c.coders}." for c in section.curves if c.coders]
    return _table("complexity", "Complexity", columns, rows, [note, *coders])


def origins(section: Section) -> Table:
    """Tabulate each curve's source, what its rate counts, and the settings that set it apart."""
    described = [curve for curve in section.curves if shared_settings(curve)]
    apart = distinctions([shared_settings(curve) for curve in described])
    own = {id(curve): keys for curve, keys in zip(described, apart, strict=True)}
    keys = list(dict.fromkeys(key for each in apart for key in each))
    columns = [Column("Curve"), Column("Points", "d"), Column("Rate counts")]
    columns += map(Column, ("Intra period", "Frames", "Colour"))
    rows: list[list[Any]] = []
    for curve in section.curves:
        values = own.get(id(curve), {})
        shown = [as_typed(values[key]) if key in values else None for key in keys]
        shown = [*(described_settings(curve) if curve.video else [None] * 3), *shown]
        rows.append([curve.label, len(curve.points), RATES[curve.rate], *shown, curve.origin])
    return _table("curves", "Curves", [*columns, *map(Column, keys), Column("Source")], rows)


def clips(section: Section) -> Table:
    """Tabulate the rate and quality of each video clip, at each rate point of each curve."""
    rows = [
        ([row["name"], curve.label], row)
        for curve, point in _by_rate(section)
        for row in point.by_image.values()
        if "frames" in row
    ]
    rows.sort(key=lambda row: row[0][0])
    return _measures(section, "clips", "By clip", ["Clip", "Curve"], rows)


def points(section: Section) -> Table:
    """Tabulate the mean rate and quality at each rate point of each curve."""
    rows = [([curve.label], point.means) for curve, point in _by_rate(section)]
    return _measures(section, "points", "Rate points", ["Curve"], rows)


def _by_rate(section: Section) -> Iterator[tuple[Result, RatePoint]]:
    return ((curve, point) for curve in section.curves for point in curve.by_rate)


def _measures(
    section: Section,
    name: str,
    title: str,
    headings: list[str],
    rows: list[tuple[list[str], dict[str, Any]]],
) -> Table:
    """Tabulate rates and metrics.

    Each row is a pair of its cells under `headings` and its scores.
    """
    keys = ["bpp", "bitrate", *section.metrics]
    columns = [*map(Column, headings)]
    columns += [Column(RATE_TITLES["bpp"], ".4f"), Column(RATE_TITLES["bitrate"], ".1f")]
    columns += [Column(section.measure(metric).heading(), ".4f") for metric in section.metrics]
    return _table(name, title, columns, [[*cells, *map(row.get, keys)] for cells, row in rows])
