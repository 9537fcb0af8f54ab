"""Ranks a study's variants by the metric that chose their `best.pt`."""

import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from compressai_runner.config import grid
from compressai_runner.config.difference import distinctions, label, settings
from compressai_runner.config.reading import leaves
from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.of_runs.choice import Run, choose, runs_under
from compressai_runner.store.study_record import StudyRecord
from compressai_runner.study.table import aligned
from compressai_runner.training.monitor import Monitor

_IMAGES = r"(path|dataset|split|limit|crop|downscale|frames)\b"
# Any argument of a user's task or runner may weigh the loss. These, of the built-in tasks, do not.
_NO_WEIGHT = r"(pad_\w+|forward|compress|decompress|intra_period|matrix|colour_range)\b"
_LOSS = rf"runner\.|task\.(?!{_NO_WEIGHT})|models?\..*(lmbda|lambda)"


class Ranking(NamedTuple):
    """A table of text, and a sentence that names its winner."""

    title: str
    header: list[str]
    rows: list[list[str]]
    verdict: str

    def __str__(self) -> str:
        return f"\n{self.title}\n{aligned(self.header, self.rows)}\n{self.verdict}"


def meaning_of(metric: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that define a metric. Runs that differ in one cannot be ranked by it."""
    loader, _, name = metric.partition(".")
    keys = rf"loaders\.{re.escape(loader)}\.{_IMAGES}"
    if "loss" in name or name == "distortion":
        keys += f"|{_LOSS}"
    held_out = dict(leaves({"loaders": config.get("loaders", {})}))
    flat = (held_out | settings(config)).items()
    return {key: value for key, value in flat if re.match(rf"(stages\.[^.]+\.)?({keys})", key)}


def monitor_of(metric: str, config: Mapping[str, Any]) -> Monitor:
    """Return a metric with its direction, which the config's `best` callback may give."""
    stages = [*config.get("stages", {}).values()]
    specs = (part.get("callbacks", {}).get("best") or {} for part in [*stages[-1:], config])
    return Monitor(metric, next((spec["mode"] for spec in specs if spec.get("mode")), None))


def title_of(monitor: Monitor) -> str:
    return f"Ranking by {monitor.text} ({'higher' if monitor.mode == 'max' else 'lower'} is better)"


def behind(value: float, best: float) -> str:
    """Format a value's distance from the best, as a share of that."""
    return f"{abs(value / best - 1):.2%}" if best and value != best else ""


def ranking_of(study: StudyRecord) -> Ranking | None:
    """Rank the variants at each rate by their mean over the seeds, if there are any to compare."""
    runs, _ = choose([run for run in runs_under([study.folder]) if run.variant is not None])
    runs = [run for run in runs if (run.folder.record.get("best") or {}).get("value") is not None]
    if not runs:
        return None
    monitor = monitor_of(runs[0].folder.record["best"]["metric"], runs[0].config)
    rates = {grid.label(point): point.get(study.rate) for point in grid.points(study.sweep)}

    def conditions(run: Run) -> dict[str, Any]:
        return meaning_of(monitor.text, run.config) | {study.rate: rates[run.label]}

    runs = [run for run in runs if run.folder.record["best"]["metric"] == monitor.text]
    groups = [*grouped(runs, lambda run: repr(sorted(conditions(run).items()))).values()]
    places = distinctions([conditions(group[0]) for group in groups])
    rows, winners = [], []
    for place, group in zip(places, groups, strict=True):
        by_name = grouped(group, lambda run: run.name or grid.describe(run.variant or {}))
        values = {n: [r.folder.record["best"]["value"] for r in by_name[n]] for n in by_name}
        means = {name: statistics.fmean(each) for name, each in values.items()}
        if len(names := sorted(means, key=lambda name: monitor.badness(means[name]))) > 1:
            winners.append(names[0])
            for rank, name in enumerate(names, 1):
                seeds, mean = values[name], means[name]
                spread = f"{statistics.stdev(seeds):.2g} over {len(seeds)}" if seeds[1:] else ""
                gap = behind(mean, means[names[0]])
                rows.append([label(place), str(rank), name, f"{mean:.5g}", gap, spread])
    if not rows:
        return None
    header = ["At", "Rank", "Variant", monitor.text, "Behind", "SD of seeds"]
    used = [n for n in range(len(header)) if any(row[n] for row in rows)]
    header, *rows = ([row[n] for n in used] for row in [header, *rows])
    first = statistics.mode(winners)
    share = f" at {winners.count(first)} of {len(winners)}" if winners[1:] else ""
    return Ranking(title_of(monitor), header, rows, f"Ranked first{share}: {first}.")
