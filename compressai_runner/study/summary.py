"""Logs a study's summary as a run in Aim. It has a run folder too, so that `rebuild` keeps it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from compressai_runner.config.reading import leaves
from compressai_runner.curves.compare.bdrate import BdRate
from compressai_runner.curves.result.measures import Measure
from compressai_runner.experiment import aim_logger_of, has_other_label, update_names
from compressai_runner.loggers.aim import AimLogger
from compressai_runner.loggers.aim_repo import holder_above, is_server
from compressai_runner.loggers.media import MediaLogger
from compressai_runner.reports import charts
from compressai_runner.reports.sections import Comparison, Section
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import SUMMARY, find_runs, is_summary, stored_config
from compressai_runner.study.plan import Study
from compressai_runner.study.ranking import Ranking
from compressai_runner.support.console import listed, say
from compressai_runner.support.environment import expanded
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import slug
from compressai_runner.visuals.charts import Chart, logged_figure, logged_table

_HEADER = ("Curve", "Anchor", "Metric", "BD-rate", "95% interval", "Range")


class Aim(NamedTuple):
    """Where a summary is in Aim."""

    repo: str
    experiment: str | None
    name: str | None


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
    return [*names, f"{found.rate:+.2f}%", interval, extent_of(found, each.metric)]


def extent_of(found: BdRate, metric: str) -> str:
    """Format what a BD-rate is over, such as `30.33 to 35.26 dB, from 4 points`."""
    low, high = (f"{value:.{Measure(metric).decimals}f}" for value in found.interval)
    return f"{low} to {high} {found.unit}".rstrip() + f", from {found.points[1]} points"


def _rates(loader: str, section: Section) -> Iterator[dict[str, Any]]:
    """Yield a section's BD-rates, as they are logged among the hyperparameters."""
    for each in _once(section):
        if isinstance(found := each.outcome, BdRate):
            rate: dict[str, Any] = {"loader": loader, "curve": each.test.label}
            rate |= {"anchor": each.anchor.label, "images": section.images.title}
            rate |= {"metric": each.metric, "percent": found.rate, "points": found.points[1]}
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


class Summary:
    """Collects what the run of a whole study or search shows, and then logs it."""

    def __init__(self, study: Path) -> None:
        self._folder = RunFolder(study / SUMMARY)
        #: Plotly figures and arrays of pixels, by their loader, if they have one, and their name.
        self.figures: dict[tuple[str | None, str], Any] = {}
        #: The lines of its description.
        self.headlines: list[str] = []
        self.hparams: dict[str, Any] = {}
        self._status: dict[str, Any] = {}

    def note_failures(self, labels: Sequence[str], total: int, noun: str) -> None:
        """Mark it as failed for these members, or else as finished. Without this, it stays."""
        error = f"{len(labels)} of {total} {noun} failed, and are missing here: {listed(labels)}"
        self._status = {"status": "finished", "error": None}
        if labels:
            self._status = {"status": "failed", "error": error}

    def add_ranking(self, ranking: Ranking) -> None:
        self.figures[None, "ranking"] = logged_table(ranking.title, ranking.header, ranking.rows)
        self.headlines.insert(0, f"{ranking.title}. {ranking.verdict}")

    def add_curves(self, loader: str, sections: list[Section], rate_key: str) -> None:
        """Add the curves and BD-rates of one inference loader."""
        for number, section in enumerate(sections, 1):
            images, suffix = section.images.title, f"-{number}" if number > 1 else ""
            place = images if slug(images) == loader else f"{loader}, {images}"
            title = f"{self._folder.path.resolve().parent.name}: {place}"
            self.hparams.setdefault("bd_rates", []).extend(_rates(loader, section))
            for metric in section.metrics:
                chart = _curves(section, metric, rate_key)
                self.figures[loader, f"curves/{metric}{suffix}"] = logged_figure(chart, title)
            if rows := [_row(each) for each in _once(section)]:
                title += ". A BD-rate below 0 saves bits"
                table = logged_table(title, _HEADER, rows, section.remarks)
                self.figures[loader, f"bd_rates{suffix}"] = table
            for curve, anchor, metric, rate, _, over in (r for r in rows if r[2] == rows[0][2]):
                said = f"{rate} over {over}" if rate.endswith("%") else rate
                self.headlines.append(f"{place}, {metric}: {curve} against {anchor}: {said}.")
            self.headlines += section.remarks

    def log(self, settings: dict[str, Any], aim: Aim | None) -> None:
        """Log it, with the study's settings, to the `summary` folder, and to Aim if it is on."""
        folder = self._folder
        loggers: list[MediaLogger | AimLogger] = [MediaLogger(folder.path)]
        if aim:
            loggers.append(AimLogger(*aim))
        with folder.claimed():
            status = {"status": folder.record.get("status", "finished")} | self._status
            folder.note(**status, description="\n".join(dict.fromkeys(self.headlines)))
            for logger in loggers:
                try:
                    logger.log_hparams(settings | self.hparams, _Place(folder))
                    for (loader, tag), figure in self.figures.items():
                        log = logger.log_image if hasattr(figure, "shape") else logger.log_figure
                        log(tag, figure, _Place(folder, loader))
                    if isinstance(logger, AimLogger):
                        logger.log_status(folder.record, _Place(folder))
                finally:
                    logger.close_log()
        if aim:
            say(f"The summary is in Aim, as the run '{aim.name}' of {aim.repo}.")


def aim_of(study: Study) -> Aim | None:
    """Return where a study's config puts its summary in Aim, if it does."""
    spec = aim_logger_of(study.members[0].config.data)
    return Aim(spec["repo"], spec["experiment"], study.name) if spec else None


def earlier_aim(study: Path) -> Aim | None:
    """Return where a study's last sweep has put its summary in Aim, if it has."""
    record = RunFolder(study / SUMMARY).read_record()
    if "aim_hash" not in record:
        return None
    member = next(run for run in find_runs(study) if not is_summary(run))
    spec = stored_config(member).get("loggers", {}).get("aim") or {}
    holder = holder_above(study)
    repo = expanded(spec["repo"]) if "repo" in spec else holder and os.path.relpath(holder)
    return Aim(repo, record.get("aim_experiment"), record.get("aim_name")) if repo else None


def show_members(study: Study) -> None:
    """Give Aim the members that it lacks or has under another name.

    Those are the copies of other runs, and SLURM's jobs, which cannot write to its folder.
    """
    for member in study.members:
        spec, record = aim_logger_of(member.config.data), member.folder.read_record()
        is_behind = spec and record.get("aim_name") != spec["name"]
        if spec and study.settings.launcher == "slurm" and not is_server(spec["repo"]):
            is_behind = True
        if member.folder.has_results and (is_behind or has_other_label(member.config)):
            with contextlib.suppress(InputError):  # someone else is working on it
                update_names(member.config)
