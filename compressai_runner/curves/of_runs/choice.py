"""Decides which runs count as points of a curve, and says why each of the others does not."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import multimode
from typing import Any

from compressai_runner.config import grid
from compressai_runner.config.difference import settings
from compressai_runner.curves.grouping import grouped
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import find_runs, is_summary, label_of, stored_settings
from compressai_runner.store.study_record import StudyRecord, length_of, read_study
from compressai_runner.support.console import listed

#: The keys that move a run along its curve, and those that say which weights it started from.
RATES = ("task.lmbda", "task.target_bpp")
STARTS = ("init_from", "init", "load_from")


@dataclass(frozen=True, eq=False)
class Run:
    """A run, with its record and config, and its place in a study."""

    folder: RunFolder
    config: dict[str, Any]
    #: Whether the user named the run itself, and not a folder above it.
    is_named: bool
    #: The study in whose folder it lies.
    study: StudyRecord | None
    #: Its swept values other than the rate and the seed, if it is in that study's grid.
    variant: grid.Values | None
    #: Its label in that grid, or else its folder's name.
    label: str

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return settings(self.config)

    @property
    def name(self) -> str | None:
        """The name that the user has given to its curve, if any."""
        if self.study and self.variant is not None:
            return self.study.names.get(grid.label(self.variant))
        return label_of(self.folder, self.config)

    @property
    def rate(self) -> str:
        """What sets it apart from the other points of its curve."""
        return repr([self.settings.get(key) for key in RATES])

    def settings_without(self, *keys: str) -> str:
        """Return text that is equal for runs which differ in nothing but these keys."""
        ignored = tuple(f"{key}." for key in keys)
        return repr(sorted(p for p in self.settings.items() if not f"{p[0]}.".startswith(ignored)))

    @functools.cached_property
    def kind(self) -> str:
        """What it shares with the other points and seeds of its curve, if it is no member."""
        return self.settings_without(*RATES, *STARTS, "seed")

    @property
    def family(self) -> Any:
        """What it shares with the other points and seeds of its curve."""
        if self.study and self.variant is not None:
            return self.study.folder, grid.label(self.variant)
        return self.kind

    @property
    def unfinished(self) -> str | None:
        """How far it has got, in words, unless it has finished."""
        record = self.folder.record
        if record.get("status") == "finished":
            return None
        if not record:
            return "not started"
        state = "failed" if record.get("status") == "failed" else "unfinished"
        total = f" of {self.config['steps']}" if self.config.get("steps") else ""
        return f"{state} at step {record.get('step', 0)}{total}"


def runs_under(paths: Iterable[Path]) -> list[Run]:
    """Return each run at or under these folders once. A study's members are in its grid's order."""

    @functools.cache
    def study_in(folder: Path) -> tuple[StudyRecord | None, dict[str, tuple[grid.Values, str]]]:
        """Return a study, and each member's variant and label by its folder's name."""
        if not (study := read_study(folder)):
            return None, {}
        variants = study.variants().items()
        return study, {study.folder_of(label).name: (values, label) for label, values in variants}

    found: dict[Path, Run] = {}

    def add(folder: RunFolder, is_named: bool) -> None:
        if (real := folder.path.resolve()) not in found:
            folder.read_record()
            typed = Path(os.path.abspath(folder.path))
            place = typed if study_in(typed.parent.resolve())[0] else real
            study, members = study_in(place.parent.resolve())
            variant, label = members.get(place.name, (None, place.name))
            found[real] = Run(folder, stored_settings(folder), is_named, study, variant, label)

    @functools.cache
    def add_members(study: Path) -> None:
        """Add all of a grid, since a member may never have started, or be a link."""
        for name in study_in(study.resolve())[1]:
            add(RunFolder(study / name), False)

    for path in paths:
        add_members(path)
        for folder in find_runs(path, also_trainers=True):
            if not (is_named := folder.path == path):
                add_members(folder.path.parent)
            if not is_summary(folder):
                add(folder, is_named)
    return list(found.values())


def choose(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """Return the runs that count, and sentences that name the others.

    A member that has left its study's grid counts only if it is named, and would not join the
    curve of a member that is still there.
    """
    reasons = {run: reason for run in runs if (reason := run.unfinished)}
    current = {
        (run.study.folder, run.kind) for run in runs if run.study and run.variant is not None
    }
    by_study = defaultdict(list)
    for run in runs:
        if run.study is None:
            continue
        if run.variant is None:
            if not run.is_named or (run.study.folder, run.kind) in current:
                reasons[run] = "no longer in the study's grid"
        elif run not in reasons:
            by_study[run.study.folder].append((run, run.study.lengths[run.label]))
    for members in by_study.values():
        reasons |= _of_other_length(members)
    return [run for run in runs if run not in reasons], sentences(reasons)


def _of_other_length(members: list[tuple[Run, int]]) -> dict[Run, str]:
    """Find the members that trained for longer or shorter than the study asks, each with its plan.

    If all of them did, the commonest length takes the place of the study's.
    """
    shares = {run: length_of(run.config) / planned for run, planned in members}
    usual = 1 if 1 in shares.values() else min(multimode(shares.values()))
    unit = "epochs" if "epochs" in members[0][0].config else "steps"
    return {
        run: f"trained for {length_of(run.config)} {unit} instead of {round(usual * planned)}"
        for run, planned in members
        if shares[run] != usual
    }


def sentences(reasons: Mapping[Run, str]) -> list[str]:
    """Name the runs that are left out, in one sentence for each reason."""
    return [
        f"{listed([str(run.folder.path) for run in runs])} {'are' if runs[1:] else 'is'} "
        f"left out: {reason}."
        for reason, runs in grouped(reasons, reasons.get).items()
    ]
