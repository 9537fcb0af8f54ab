"""A search's trials, and what it ends with: their table, their plot and `best.yaml`."""

import csv
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogFormatter, MaxNLocator
from PIL import Image

from compressai_runner.config import grid
from compressai_runner.config.difference import as_typed, label
from compressai_runner.config.loading import Config
from compressai_runner.config.recording import recorded_yaml
from compressai_runner.store.search_record import Curve
from compressai_runner.study.member import Member
from compressai_runner.study.plan import Study
from compressai_runner.study.ranking import Ranking, behind, title_of
from compressai_runner.study.summary import Summary, aim_of, show_members
from compressai_runner.support.console import say
from compressai_runner.support.files import atomic_writer, write_text
from compressai_runner.training.monitor import Monitor

_MARKS: dict[str, dict[str, Any]] = {
    "best": {"marker": "*", "s": 170, "color": "#d1495b", "zorder": 4},
    "finished": {"marker": "o", "color": "#1f5fa8"},
    "pruned": {"marker": "o", "facecolor": "none", "edgecolor": "#777777"},
    "diverged": {"marker": "x", "color": "#222222"},
    "failed": {"marker": "+", "color": "#222222"},
}


@dataclass
class Trial:
    """One point of a search's space, with its member unless those values make no config."""

    values: grid.Values
    member: Member | None
    failure: str | None = None
    #: Its curve, once it has finished and others are held to that.
    curve: Curve | None = None

    @property
    def record(self) -> dict[str, Any]:
        return self.member.folder.read_record() if self.member else {}

    @property
    def state(self) -> str:
        """`finished`, `pruned`, `diverged` or `failed`, once it has ended."""
        if self.member and self.member.verdict:
            return self.member.verdict
        return "finished" if self.record.get("status") == "finished" else "failed"

    @property
    def value(self) -> float:
        """The best value of its metric, or NaN if it has none that counts."""
        value = (self.record.get("best") or {}).get("value")
        return value if value is not None and self.state in ("finished", "pruned") else math.nan

    @property
    def steps(self) -> int:
        """The steps that it has trained, with those that a divergence has undone."""
        record = self.record
        undone = sum(each["step"] - each["back_to"] for each in record.get("rollbacks", []))
        return record.get("step", 0) + undone


def conclude(
    study: Study, trials: Sequence[Trial], space: Mapping[str, Any], monitor: Monitor
) -> Trial | None:
    """Write, print and log the table and the plot. Return the best trial, if any has finished."""
    ranked = sorted(trials, key=lambda t: (t.state != "finished", monitor.badness(t.value)))
    best = ranked[0] if ranked[0].state == "finished" and not math.isnan(ranked[0].value) else None
    header = ["Trial", *space, monitor.text, "Behind", "State", "Steps"]
    rows, exact = [], [["trial", *space, monitor.text, "state", "steps", "folder"]]
    for trial in ranked:
        first = [str(trials.index(trial) + 1), *(as_typed(trial.values[key]) for key in space)]
        state, value, steps = trial.state, trial.value, str(trial.steps)
        gap = behind(value, best.value) if best and state == "finished" else ""
        shown, whole = ("", "") if math.isnan(value) else (f"{value:.5g}", str(value))
        rows.append([*first, shown, gap, state, steps])
        folder = trial.member.folder.path.name if trial.member else ""
        exact.append([*first, whole, state, steps, folder])
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(exact)
    write_text(study.folder / "trials.csv", text.getvalue())
    with atomic_writer(study.folder / "trials.png") as file:
        file.write(picture := _plot(trials, best, space, monitor))
    verdict = f"Ranked first: {label(best.values)}." if best else "None finished."
    summary = Summary(study.folder)
    summary.add_ranking(table := Ranking(title_of(monitor), header, rows, verdict))
    summary.figures[None, "trials"] = np.array(Image.open(io.BytesIO(picture)).convert("RGB"))
    summary.note_failures(
        [grid.label(t.values) for t in trials if t.failure], len(trials), "trials"
    )
    show_members(study)
    summary.log({"best": best and best.values}, aim_of(study))
    say(str(table))
    for key, axis in space.items():
        if best and axis.is_numeric and best.values[key] in (axis.values[0], axis.values[-1]):
            say(f"That is at an end of the range of {key}, so a wider one may do better.")
    say(f"The table and the plot are {study.folder / 'trials.csv'} and trials.png beside it.")
    return best


def write_best(folder: Path, best: Trial, config: Config) -> Path:
    """Write the config that has the best trial's values, and return its path."""
    file, comment = folder / "best.yaml", " ".join(f"# Tuned: {label(best.values)}".split())
    write_text(file, f"{comment}\n{recorded_yaml(config.data, config.references)}")
    say(f"The config with those values is {file}")
    return file


def _plot(
    trials: Sequence[Trial], best: Trial | None, space: Mapping[str, Any], monitor: Monitor
) -> bytes:
    """Draw each key against the metric, as a PNG. Trials without a value lie on the worse edge."""
    columns = min(len(space), 3)
    rows = math.ceil(len(space) / columns)
    with matplotlib.style.context(["default", {"text.parse_math": False, "font.size": 9}]):
        room = ConstrainedLayoutEngine(h_pad=0.1)  # for the marks on the edge
        figure = Figure((1.2 + 3.4 * columns, 0.5 + 3 * rows), dpi=130, layout=room)
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
        for axes in panels.flat[len(space) :]:
            axes.remove()
        for axes, (key, axis) in zip(panels.flat, space.items(), strict=False):
            _draw(axes, key, axis, trials, best, edge=float(monitor.mode != "max"))
        values = [trial.value for trial in trials if not math.isnan(trial.value)]
        if values and 0 < 3 * min(values) < max(values):
            panels[0, 0].set_yscale("log")
            _label_plainly(panels[0, 0].yaxis)
        figure.supylabel(monitor.text, size=9)
        marks = panels[0, 0].get_legend_handles_labels()
        figure.legend(*marks, loc="outside lower center", ncols=len(_MARKS), frameon=False)
        figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _draw(
    axes: Axes, key: str, axis: Any, trials: Sequence[Trial], best: Trial | None, edge: float
) -> None:
    for kind, mark in _MARKS.items():
        if own := [t for t in trials if ("best" if t is best else t.state) == kind]:
            xs = [t.values[key] if axis.is_numeric else axis.parameter(t.values[key]) for t in own]
            ys, on = [trial.value for trial in own], axes.transData
            if kind in ("diverged", "failed"):
                ys, on = [edge] * len(own), axes.get_xaxis_transform()
            axes.scatter(xs, ys, label=kind, transform=on, clip_on=False, **mark)
    if axis.is_numeric:
        low, high = axis.values[0], axis.values[-1]
        if axis.log or 0 < 10 * low < high:
            axes.set_xscale("log")
            _label_plainly(axes.xaxis)
        elif isinstance(low, int) and isinstance(high, int):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        low, high = -0.5, len(axis.values) - 0.5
        names = (grid.describe({"": value}).strip("= ") for value in axis.values)
        axes.set_xticks(range(len(axis.values)), [textwrap.fill(name, 16) for name in names])
    axes.update_datalim([(low, 1), (high, 1)], updatey=False)
    axes.autoscale_view()
    axes.set_xlabel(key)
    axes.grid(color="#e2e2e2")
    axes.set_axisbelow(True)


def _label_plainly(axis: Axis) -> None:
    """Label a logarithmic axis without TeX, which is off so that a `$` in a value stays text."""
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter())
