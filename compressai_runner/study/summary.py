"""Logs a study's summary as a run in Aim. It has a run folder too, so that `rebuild` keeps it."""

import shlex
from dataclasses import dataclass

from compressai_runner.curves.bdrate import BdRate
from compressai_runner.loggers.aim import AimLogger
from compressai_runner.loggers.media import MediaLogger
from compressai_runner.reports import charts
from compressai_runner.reports.sections import Comparison, Section
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.study.plan import Study
from compressai_runner.support.console import say
from compressai_runner.visuals.charts import logged_figure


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


def log_summary(study: Study, sections: dict[str, list[Section]]) -> None:
    """Log the study's curves and BD-rates to its `summary` folder, and to Aim if it is on."""
    folder = RunFolder(study.folder / "summary")
    loggers: list[MediaLogger | AimLogger] = [MediaLogger(folder.path)]
    aim = study.members[0].config.data["loggers"].get("aim") or {}
    repo = aim.get("repo", study.root)
    if aim.get("type") == "aim":
        loggers.append(AimLogger(repo, aim["experiment"], study.name))
    rates = [
        {"loader": loader, "curve": each.test.label, "anchor": each.anchor.label}
        | {"metric": each.metric, "percent": each.outcome.rate}
        | ({"interval": list(each.outcome.rate_interval)} if each.outcome.rate_interval else {})
        for loader, found in sections.items()
        for section in found
        for each in _once(section)
        if isinstance(each.outcome, BdRate)
    ]
    figures = {
        (loader, f"{metric}-{number}" if number > 1 else metric): logged_figure(
            charts.curves(section, metric), f"{study.name}: {loader}"
        )
        for loader, found in sections.items()
        for number, section in enumerate(found, 1)
        for metric in section.metrics
    }
    with folder.claimed():
        folder.note(status="finished")
        for logger in loggers:
            try:
                logger.log_hparams({"sweep": study.sweep, "bd_rates": rates}, _Place(folder))
                for (loader, name), figure in figures.items():
                    logger.log_figure(f"curves/{name}", figure, _Place(folder, loader))
            finally:
                logger.close_log()
    if len(loggers) > 1:
        say(f"The curves are in Aim, as the run '{study.name}' of {repo}.")
        if study.settings.launcher == "slurm" and "://" not in str(repo):
            say(
                f"To add the members, run: compressai-runner rebuild {shlex.quote(str(study.root))}"
            )
