"""Builds a section's tables as data, which the page and `formats.py` then write out."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from compressai_runner.config.difference import as_typed, distinctions
from compressai_runner.curves.compare.bdrate import BdRate, RateGap, verdict
from compressai_runner.curves.compare.settings import (
    caveats_of,
    described_samples,
    described_settings,
)
from compressai_runner.curves.of_runs.curves import shared_settings
from compressai_runner.curves.result.measures import RATE_TITLES
from compressai_runner.curves.result.result import RATES, RatePoint, Result
from compressai_runner.reports.sections import Comparison, Section
from compressai_runner.support.console import listed
from compressai_runner.support.environment import without_values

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
_MAIN_COSTS = ("parameters", "kmacs_decoder", "decoding_time")


@dataclass(frozen=True)
class Column:
    """A table's column. `spec` is the format of its numbers, and is empty if it holds text.

    `latex` is the smallest of the LaTeX tables that has it, if any does.
    """

    title: str
    spec: str = ""
    latex: Literal["compact", "full"] | None = "full"

    def show(self, cell: Cell) -> str:
        """Format a cell as text. A pair becomes a range, and None an empty string."""
        if isinstance(cell, tuple):
            return " to ".join(map(self.show, cell))
        return "" if cell is None else format(cell, self.spec)


CURVE = Column("Curve", latex="compact")
BD_RATE = Column("BD-rate (%)", "+.2f", "compact")
_INTERVAL = Column("95% interval", "+.2f", "compact")


@dataclass(frozen=True)
class Table:
    """A table's content. `name` goes into its files' names, and `title` is shown."""

    name: str
    title: str
    columns: list[Column]
    rows: list[list[Cell]]
    notes: list[str]
    #: How many of the first columns say what a row is about.
    keys: int = 1
    #: Those of the notes that are about the curves themselves, such as which runs are left out.
    remarks: Sequence[str] = ()


def _table(
    section: Section,
    name: str,
    title: str,
    columns: list[Column],
    rows: list[list[Any]],
    notes: Sequence[str] = (),
    keys: int = 1,
) -> Table:
    """Make a table with the curves' remarks, and drop its empty columns but for the BD-rate's."""
    rows = [row + [None] * (len(columns) - len(row)) for row in rows]
    kept = [n for n, c in enumerate(columns) if c is BD_RATE or any(r[n] is not None for r in rows)]
    rows = [[row[n] for n in kept] for row in rows]
    notes = without_values(list(dict.fromkeys([*section.remarks, *notes])))
    return Table(name, title, [columns[n] for n in kept], rows, notes, keys, section.remarks)


def bd_rates(section: Section, metric: str) -> Table:
    """Tabulate each curve's BD-rate against each anchor, in one metric."""
    measure, noun = section.measure(metric), section.images.noun
    value, gain = f".{measure.decimals}f", f"+.{measure.decimals + 1}f"
    columns = [
        *(CURVE, Column("Anchor", latex="compact"), BD_RATE, _INTERVAL),
        *(Column(measure.heading("BD-{}"), gain), Column(f"Per-{noun} mean (%)", "+.2f")),
        *(Column("Its 95% interval", "+.2f"), Column(f"{noun.title()}s", "d", None)),
        *(Column(measure.heading("{} range"), value), Column("Points", latex=None)),
        Column("Method", latex=None),
        Column("Rate gap of a single point (%)", "+.2f", "compact"),
        Column(measure.heading("At {}"), value),
    ]
    comparisons = [each for each in section.comparisons if each.metric == metric]
    rows: list[list[Any]] = []
    for each in comparisons:
        rows.append([each.test.label, each.anchor.label])
        if isinstance(found := each.outcome, RateGap):
            rows[-1] += [None] * 9 + [found.rate, found.at]
        elif isinstance(found, BdRate):
            rows[-1] += [found.rate, found.rate_interval, found.quality, found.per_image_mean]
            rows[-1] += [found.confidence, len(found.per_image) or None, found.interval]
            rows[-1] += [f"{found.points[1]} and {found.points[0]}", found.method]
    title, notes = f"BD-rate in {measure.title}", _notes(section, comparisons)
    return _table(section, f"bd-rate-{metric}", title, columns, rows, notes, keys=2)


def ablation(section: Section, metric: str) -> Table:
    """Tabulate each variant's BD-rate against the baseline, whether it is shown, and its costs."""
    columns = [Column("Variant", latex="compact"), Column("Seeds", "d"), BD_RATE, _INTERVAL]
    columns += [Column("Verdict", latex="compact")]
    costs = [key for key in COSTS if key != "peak_memory_bytes"]
    columns += [Column(*COSTS[key][:2]) for key in costs]

    def row(curve: Result, *figures: Any) -> list[Any]:
        return [curve.label, len(curve.seeds) or 1, *figures, *(cost(curve, k) for k in costs)]

    comparisons = [each for each in section.ablation if each.metric == metric]
    rows = [row(each.anchor, None, None, "baseline") for each in comparisons[:1]]
    for each in comparisons:
        if isinstance(found := each.outcome, BdRate):
            rows.append(row(each.test, found.rate, found.rate_interval, verdict(found)))
        else:
            said = str(found) if isinstance(found, RateGap) else "no BD-rate"
            rows.append(row(each.test, None, None, said))
    notes = _notes(section, comparisons) + _cost_notes(section)[:1]
    title = f"Ablation in {section.measure(metric).title}"
    return _table(section, f"ablation-{metric}", title, columns, rows, notes)


def _notes(section: Section, comparisons: list[Comparison]) -> list[str]:
    """Return what the intervals are over, and the comparisons' own notes and reasons."""
    over: dict[str, list[str]] = defaultdict(list)
    notes: list[str] = []
    for each in comparisons:
        notes += [each.outcome] if isinstance(each.outcome, str) else each.outcome.notes
        if isinstance(each.outcome, BdRate) and each.outcome.rate_interval:
            over[each.outcome.rate_interval_over].append(
                f"{each.test.label} against {each.anchor.label}"
            )
    said = [
        f"The 95% interval is over {what}{' alone' * (' and ' not in what)}"
        + (f" for {listed(pairs, 4)}." if len(over) > 1 else ".")
        for what, pairs in over.items()
    ]
    return [*said, *(note for note in notes if note not in section.notes)]


def cost(curve: Result, key: str) -> float | None:
    """Return a cost's mean over the curve's points, in the unit of `COSTS`, or None if unknown."""
    values = [(point.means | point.complexity).get(key) for point in curve.points]
    known = [value for value in values if value is not None]
    return statistics.fmean(known) / COSTS[key][2] if known else None


def timed_alike(section: Section) -> dict[str, Result]:
    """Return, by label, the curves that were timed on the machine of the first measured one.

    A machine is its CPU and then any GPU, so a codec that ran on that CPU alone is among them.
    """
    timed = sorted(filter(_is_timed, section.curves), key=lambda curve: curve.kind != "measured")
    own = [timed[0].machine, timed[0].machine.partition(", ")[0]] if timed else []
    return {curve.label: curve for curve in timed if curve.machine in own}


def _is_timed(curve: Result) -> bool:
    return cost(curve, "decoding_time") is not None


def complexity(section: Section) -> Table:
    """Tabulate each curve's parameters, operations, memory and coding times."""
    columns = [CURVE]
    for key, (title, spec, _) in COSTS.items():
        columns.append(Column(title, spec, "compact" if key in _MAIN_COSTS else "full"))
    columns.append(Column("Timed on"))
    rows: list[list[Any]] = []
    for curve in section.curves:
        costs = [cost(curve, key) for key in COSTS]
        if any(value is not None for value in costs):
            machine = curve.machine if curve.kind == "measured" else "not stated"
            rows.append([curve.label, *costs, machine])
    return _table(section, "complexity", "Complexity", columns, rows, _cost_notes(section))


def _cost_notes(section: Section) -> list[str]:
    timed = "frame" if section.images.noun == "clip" else "image"
    note = f"Costs are means over each curve's points. Times are for one {timed}."
    alike = timed_alike(section)
    if others := [c.label for c in section.curves if _is_timed(c) and c.label not in alike]:
        note += f" Those of {listed(others)} are from another machine, and do not compare."
    coders = [f"{c.label} was timed with {c.coders}." for c in section.curves if c.coders]
    return [note, *coders]


def origins(section: Section) -> Table:
    """Tabulate each curve's source, what its rate counts, and the settings that set it apart."""
    described = [curve for curve in section.curves if shared_settings(curve)]
    apart = distinctions([shared_settings(curve) for curve in described])
    own = {id(curve): keys for curve, keys in zip(described, apart, strict=True)}
    keys = list(dict.fromkeys(key for each in apart for key in each))
    columns = [CURVE, Column("Points", "d", "compact"), Column("Seeds", "d", "compact")]
    columns.append(Column("Rate counts", latex="compact"))
    columns += map(Column, ("Intra period", "Frames", "Colour"))
    rows: list[list[Any]] = []
    for curve in section.curves:
        values = own.get(id(curve), {})
        shown = [as_typed(values[key]) if key in values else None for key in keys]
        shown = [*(described_settings(curve) if curve.video else [None] * 3), *shown]
        counts = len(curve.points), len(curve.seeds) or None
        origin = without_values(curve.origin)
        rows.append([curve.label, *counts, RATES[curve.rate], *shown, curve.kind, origin])
    columns += [*map(Column, keys), Column("Figures"), Column("Source")]
    return _table(section, "curves", "Curves", columns, rows)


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
    keys = ["bpp", "bitrate", "bits-per-sample", *section.metrics]
    columns = [Column(heading, latex="compact") for heading in headings]
    columns += [Column(RATE_TITLES["bpp"], ".4f", "compact")]
    columns += [Column(RATE_TITLES["bitrate"], ".1f", "compact")]
    columns += [Column("Bits per sample", ".4f")]
    for n, metric in enumerate(section.metrics):
        columns.append(Column(section.measure(metric).heading(), ".4f", "full" if n else "compact"))
    cells = [[*first, *map(row.get, keys)] for first, row in rows]
    return _table(
        section, name, title, columns, cells, _protocol_notes(section), keys=len(headings)
    )


def _protocol_notes(section: Section) -> list[str]:
    """Say what the scores depend on, beyond the images: the peak, and the metrics' networks."""
    notes = []
    for curve in section.curves:
        notes += [f"Measured with {described_samples(curve)}."] if curve.samples else []
        for name, facts in curve.networks.items():
            notes.append(f"{section.measure(name).title}: {facts['network']} ({facts['weights']}).")
            notes += caveats_of(facts)
    return notes
