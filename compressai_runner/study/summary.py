"""Logs a study's summary as a run in Aim. It has a run folder too, so that `rebuild` keeps it."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from compressai_runner.config.reading import leaves
from compressai_runner.curves.compare.bdrate import BdRate
from compressai_runner.curves.result.measures import Measure
from compressai_runner.loggers.aim import AimLogger
from compressai_runner.loggers.aim_repo import is_server
from compressai_runner.loggers.media import MediaLogger
from compressai_runner.reports import charts
from compressai_runner.reports.sections import Comparison, Section
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import SUMMARY
from compressai_runner.study.plan import Study
from compressai_runner.support.console import say
from compressai_runner.visuals.charts import Chart, logged_figure, logged_table

_HEADER = ("Curve", "Anchor", "Metric", "BD-rate", "95% interval", "Range")


@dataclass
class _Place:
    """Stands in for a runner in calls to loggers.

    Its step is fixed, so a repeat replaces figures.
    """

    folder: RunFolder
    loader_key: str | None = None
    step: int = 0
    batch_step: int = 0
    epoch_step: int = 0


def _once(section: Section) -> list[Comparison]:
    """Return the comparisons with the anchors and the baseline, which may be an anchor too."""
    with_baseline = any(anchor is section.baseline for anchor in section.anchors)
    return section.comparisons + ([] if with_baseline else section.ablation)


def _row(each: Comparison) -> list[str]:
    """Return a comparison's cells in the table of BD-rates."""
    names, found = [each.test.label, each.anchor.label, Measure(each.metric).title], each.outcome
    if not isinstance(found, BdRate):
        return [*names, "no BD-rate", "", str(found)]
    interval = "{:+.2f}% to {:+.2f}%".format(*found.rate_interval) if found.rate_interval else ""
    return [*names, f"{found.rate:+.2f}%", interval, quality_range(found, each.metric)]


def quality_range(found: BdRate, metric: str) -> str:
    """Format the qualities that a BD-rate is over, such as `30.33 to 35.26 dB`."""
    low, high = (f"{value:.{Measure(metric).decimals}f}" for value in found.interval)
    return f"{low} to {high} {found.unit}".rstrip()


def _rates(loader: str, section: Section) -> Iterator[dict[str, Any]]:
    """Yield a section's BD-rates, as they are logged among the hyperparameters."""
    for each in _once(section):
        if isinstance(found := each.outcome, BdRate):
            rate: dict[str, Any] = {"loader": loader, "curve": each.test.label}
            rate |= {"anchor": each.anchor.label, "images": section.images.title}
            rate |= {"metric": each.metric, "percent": found.rate}
            if found.rate_interval:
                rate["interval"] = list(found.rate_interval)
            yield rate


def _curves(section: Section, metric: str, rate_key: str) -> Chart:
    """Chart a section's curves, with each member's lambda or other rate setting shown on hover."""
    chart, texts = charts.curves(section, metric), {}
    for curve in section.curves:
        for point in curve.points:
            settings = dict(leaves(point.config)) | dict(point.settings)
            key = "level" if settings.get("level") is not None else rate_key
            if settings.get(key) is not None:
                texts[curve.label, point.means.get(metric)] = f"{key} = {settings[key]}"
    hovers = ([texts.get((s.label, y), "") for _, y in s.points] for s in chart.series)
    pairs = zip(chart.series, hovers, strict=True)
    return replace(chart, series=[replace(s, texts=t) if any(t) else s for s, t in pairs])


def log_summary(study: Study, sections: dict[str, list[Section]]) -> None:
    """Log the study's curves and BD-rates to its `summary` folder, and to Aim if it is on."""
    folder = RunFolder(study.folder / SUMMARY)
    loggers: list[MediaLogger | AimLogger] = [MediaLogger(folder.path)]
    aim = study.members[0].config.data["loggers"].get("aim") or {}
    repo = aim.get("repo", study.root)
    if aim.get("type") == "aim":
        loggers.append(AimLogger(repo, aim["experiment"], study.name))
    rates: list[dict[str, Any]] = []
    figures, headlines = {}, []
    for loader, found in sections.items():
        for number, section in enumerate(found, 1):
            place, suffix = f"{loader}, {section.images.title}", f"-{number}" if number > 1 else ""
            title = f"{study.name}: {place}"
            rates += _rates(loader, section)
            for metric in section.metrics:
                chart = _curves(section, metric, study.settings.rate)
                figures[loader, f"curves/{metric}{suffix}"] = logged_figure(chart, title)
            if rows := [_row(each) for each in _once(section)]:
                title += ". A BD-rate below 0 saves bits"
                table = logged_table(title, _HEADER, rows, section.remarks)
                figures[loader, f"bd_rates{suffix}"] = table
                main = (row for row in rows if row[2] == rows[0][2])
                headlines += [f"{place}, {r[2]}: {r[0]} against {r[1]}: {r[3]}." for r in main]
            headlines += section.remarks
    with folder.claimed():
        folder.note(status="finished", description="\n".join(dict.fromkeys(headlines)))
        for logger in loggers:
            try:
                logger.log_hparams({"sweep": study.sweep, "bd_rates": rates}, _Place(folder))
                for (loader, tag), figure in figures.items():
                    logger.log_figure(tag, figure, _Place(folder, loader))
                if isinstance(logger, AimLogger):
                    logger.log_status(folder.record, _Place(folder))
            finally:
                logger.close_log()
    if len(loggers) > 1:
        say(f"The curves are in Aim, as the run '{study.name}' of {repo}.")
        if study.settings.launcher == "slurm" and not is_server(str(repo)):
            root = shlex.quote(str(study.root))
            say(f"To add the members, run: compressai-runner rebuild {root}")
