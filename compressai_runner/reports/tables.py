"""Builds a section's tables as data, which the page and `formats.py` then write out."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from compressai_runner.config.difference import as_typed, distinctions
from compressai_runner.curves.compare.bdrate import BdRate, RateGap, verdict
from compressai_runner.curves.compare.settings import (
    caveats_of,
    described_colours,
    described_samples,
)
from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.of_runs.curves import shared_settings
from compressai_runner.curves.result.measures import RATE_TITLES
from compressai_runner.curves.result.protocol import protocol_of
from compressai_runner.curves.result.result import RATES, Result
from compressai_runner.reports.sections import Comparison, Section
from compressai_runner.support.console import listed
from compressai_runner.support.environment import without_values

Cell = str | float | tuple[float, float] | None
#: Each row has the same columns in the same order, with its own cell for each.
Rows = list[dict["Column", Any]]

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


@dataclass(frozen=True, eq=False)  # two columns may have one title
class Column:
    """A table's column. `spec` is the format of its numbers, and is empty if it holds text.

    `latex` is the smallest of the LaTeX tables that has it, if any does. A column without any
    cell is dropped, unless it `is_required`.
    """

    title: str
    spec: str = ""
    latex: Literal["compact", "full"] | None = "full"
    is_required: bool = False

    def show(self, cell: Cell) -> str:
        """Format a cell as text. A pair becomes a range, and None an empty string."""
        if isinstance(cell, tuple):
            return " to ".join(map(self.show, cell))
        return "" if cell is None else format(cell, self.spec)


CURVE = Column("Curve", latex="compact")
BD_RATE = Column("BD-rate (%)", "+.2f", "compact", is_required=True)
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
    #: What stands for it in one column of a paper, if leaving out columns is not enough.
    compact: "Table | None" = None


def _table(
    section: Section, name: str, title: str, rows: Rows, notes: Sequence[str] = (), keys: int = 1
) -> Table:
    """Make a table with the curves' remarks, and drop the empty columns that are not required."""
    columns = list(rows[0]) if rows else []
    full = [list(row.values()) for row in rows]
    kept = [
        n for n, c in enumerate(columns) if c.is_required or any(r[n] is not None for r in full)
    ]
    cells = [[row[n] for n in kept] for row in full]
    notes = without_values(list(dict.fromkeys([*section.remarks, *notes])))
    return Table(name, title, [columns[n] for n in kept], cells, notes, keys, section.remarks)


def bd_rates(section: Section, metric: str) -> Table:
    """Tabulate each curve's BD-rate against each anchor, in one metric."""
    measure, noun = section.measure(metric), section.images.noun
    value, gain = f".{measure.decimals}f", f"+.{measure.decimals + 1}f"

    def row(each: Comparison) -> dict[Column, Any]:
        found = each.outcome if isinstance(each.outcome, BdRate) else None
        gap = each.outcome if isinstance(each.outcome, RateGap) else None
        return {
            CURVE: each.test.label,
            Column("Anchor"): each.anchor.label,
            BD_RATE: found and found.rate,
            _INTERVAL: found and found.rate_interval,
            Column(measure.heading("BD-{}"), gain): found and found.quality,
            Column(f"Per-{noun} mean (%)", "+.2f"): found and found.per_image_mean,
            Column("Its 95% interval", "+.2f"): found and found.confidence,
            Column(f"{noun.title()}s", "d", None): found and (len(found.per_image) or None),
            Column(measure.heading("{} range"), value): found and found.interval,
            Column("Points", latex=None): found and f"{found.points[1]} and {found.points[0]}",
            Column("Method", latex=None): found and found.method,
            Column("Rate gap of a single point (%)", "+.2f"): gap and gap.rate,
            Column(measure.heading("At {}"), value): gap and gap.at,
        }

    comparisons = [each for each in section.comparisons if each.metric == metric]
    title, notes = f"BD-rate in {measure.title}", _notes(section, comparisons)
    table = _table(section, f"bd-rate-{metric}", title, [*map(row, comparisons)], notes, keys=2)
    return replace(table, compact=_table(section, table.name, title, _crossed(comparisons), notes))


def _crossed(comparisons: list[Comparison]) -> Rows:
    """Return a row for each curve, and a column for each anchor. One leaves room for intervals."""
    outcomes = {(each.test.label, each.anchor.label): each.outcome for each in comparisons}
    anchors, rows = dict.fromkeys(anchor for _, anchor in outcomes), []
    for curve in dict.fromkeys(curve for curve, _ in outcomes):
        row: dict[Column, Any] = {Column(BD_RATE.title, latex="compact"): curve}
        for anchor in anchors:
            outcome = outcomes.get((curve, anchor))
            found = outcome if isinstance(outcome, BdRate) else None
            gap = outcome if isinstance(outcome, RateGap) else None
            row[replace(BD_RATE, title=f"vs. {anchor}")] = found and found.rate
            if len(anchors) == 1:
                row[_INTERVAL] = found and found.rate_interval
            row[Column(f"One point's rate gap vs. {anchor}", "+.2f", "compact")] = gap and gap.rate
        rows.append(row)
    return rows


def ablation(section: Section, metric: str) -> Table:
    """Tabulate each variant's BD-rate against the baseline, whether it is shown, and its costs."""

    def row(curve: Result, said: str, found: BdRate | None = None) -> dict[Column, Any]:
        return {
            Column("Variant", latex="compact"): curve.label,
            Column("Seeds", "d"): len(curve.by_seed),
            BD_RATE: found and found.rate,
            _INTERVAL: found and found.rate_interval,
            Column("Verdict", latex="compact"): said,
            **{Column(*COSTS[k][:2]): cost(curve, k) for k in COSTS if k != "peak_memory_bytes"},
        }

    comparisons = [each for each in section.ablation if each.metric == metric]
    rows = [row(each.anchor, "baseline") for each in comparisons[:1]]
    for each in comparisons:
        if isinstance(found := each.outcome, BdRate):
            rows.append(row(each.test, verdict(found), found))
        else:
            rows.append(row(each.test, str(found) if isinstance(found, RateGap) else "no BD-rate"))
    notes = _notes(section, comparisons) + _cost_notes(section)[:1]
    title = f"Ablation in {section.measure(metric).title}"
    return _table(section, f"ablation-{metric}", title, rows, notes)


def _notes(section: Section, comparisons: list[Comparison]) -> list[str]:
    """Return what the intervals are over, and the comparisons' own notes and reasons."""
    outcomes, notes = [each.outcome for each in comparisons], []
    with_interval = (each for each in outcomes if isinstance(each, BdRate) and each.rate_interval)
    groups = grouped(with_interval, lambda found: found.rate_interval_over)
    for over, group in groups.items():
        said = f"The 95% interval is over {over}{'' if ' and ' in over else ' alone'}"
        pairs = [f"{found.names[1]} against {found.names[0]}" for found in group]
        notes.append(f"{said} for {listed(pairs, 4)}." if len(groups) > 1 else f"{said}.")
    for each in outcomes:
        notes += [each] if isinstance(each, str) else each.notes
    return [note for note in notes if note not in section.notes]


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
    rows: Rows = []
    for curve in section.curves:
        costs = {
            Column(title, spec, "compact" if key in _MAIN_COSTS else "full"): cost(curve, key)
            for key, (title, spec, _) in COSTS.items()
        }
        if any(value is not None for value in costs.values()):
            machine = curve.machine if curve.kind == "measured" else "not stated"
            rows.append({CURVE: curve.label, **costs, Column("Timed on"): machine})
    return _table(section, "complexity", "Complexity", rows, _cost_notes(section))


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

    def row(curve: Result) -> dict[Column, Any]:
        values = own.get(id(curve), {})
        protocol = protocol_of(curve)
        return {
            CURVE: curve.label,
            Column("Points", "d", "compact"): len(curve.points),
            Column("Seeds", "d", "compact"): len(curve.seeds) or None,
            Column("Rate counts", latex="compact"): RATES[curve.rate],
            Column("Intra period"): protocol.get("intra period"),
            Column("Reset period"): protocol.get("reset period"),
            Column("Frames"): protocol.get("frame count"),
            Column("Colour"): described_colours(curve) if curve.video else None,
            Column("Chroma"): protocol.get("chroma filter"),
            **{Column(key): as_typed(values[key]) if key in values else None for key in keys},
            Column("Figures"): curve.kind,
            Column("Source"): without_values(curve.origin),
        }

    return _table(section, "curves", "Curves", [*map(row, section.curves)])


def clips(section: Section) -> Table:
    """Tabulate the rate and quality of each video clip, at each rate point of each curve."""
    clip, columns = Column("Clip", latex="compact"), _score_columns(section)
    rows: Rows = [
        {clip: row["name"], CURVE: curve.label, **{c: row.get(key) for key, c in columns}}
        for curve in section.curves
        for point in curve.by_rate
        for row in point.by_image.values()
        if "frames" in row
    ]
    rows.sort(key=lambda row: row[clip])
    return _table(section, "clips", "By clip", rows, _protocol_notes(section), keys=2)


def points(section: Section) -> Table:
    """Tabulate the mean rate and quality at each rate point of each curve."""
    columns = _score_columns(section)
    rows: Rows = [
        {CURVE: curve.label, **{column: point.means.get(key) for key, column in columns}}
        for curve in section.curves
        for point in curve.by_rate
    ]
    return _table(section, "points", "Rate points", rows, _protocol_notes(section))


def _score_columns(section: Section) -> list[tuple[str, Column]]:
    """Return the key and the column of each rate and metric."""
    columns = [
        ("bpp", Column(RATE_TITLES["bpp"], ".4f", "compact")),
        ("bitrate", Column(RATE_TITLES["bitrate"], ".1f", "compact")),
        ("bits-per-sample", Column("Bits per sample", ".4f")),
    ]
    for n, metric in enumerate(section.metrics):
        heading = section.measure(metric).heading()
        columns.append((metric, Column(heading, ".4f", "full" if n else "compact")))
    return columns


def _protocol_notes(section: Section) -> list[str]:
    """Say what the scores depend on, beyond the images: the peak, and the metrics' networks."""
    notes = []
    for curve in section.curves:
        if curve.samples:
            notes.append(f"Measured with {described_samples(curve)}.")
        for name, facts in curve.networks.items():
            notes.append(f"{section.measure(name).title}: {facts['network']} ({facts['weights']}).")
            notes += caveats_of(facts)
    return notes
