"""Finds the runs under a folder, and summarises each from its own files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compressai_runner.config.difference import distinctions, settings
from compressai_runner.config.digests import DIGESTS
from compressai_runner.config.reading import read_file
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.trainer_run import TrainerRun, folder_at
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

#: The folder of a study's own Aim run, which holds curves and trains nothing.
SUMMARY = "summary"
#: The file that makes a folder a study.
STUDY_FILE = "study.json"
#: The file that makes a folder a search.
SEARCH_FILE = "tune.json"


@dataclass(frozen=True)
class RunSummary:
    """The state of one run, as `list_runs` returns it and `compressai-runner runs` prints it.

    Attributes:
        name: The run's path relative to the root, or the folder's name if the root is the run
            itself.
        path: The run's folder.
        status: One of `running`, `finished`, `interrupted`, `failed`, `killed` and `unreadable`.
        step: The step of the last checkpoint.
        best: The `metric`, `value` and `step` of `best.pt`, or None if none is recorded.
        updated: When the run's record was last written, as an ISO 8601 time in UTC.
        differences: The dotted config keys in which it differs from the other runs listed, with its
            own values.
        label: The name of its curve, if the user has given one.
    """

    name: str
    path: Path
    status: str
    step: int = 0
    best: dict[str, Any] | None = None
    updated: str | None = None
    differences: dict[str, Any] = field(default_factory=dict)
    label: str | None = None


def list_runs(root: str | Path = "runs") -> list[RunSummary]:
    """Return a summary of every run under `root`, in order of name.

    Dry runs, hidden folders and subfolders with their own Aim repo are left out. A run that cannot
    be read gives a warning, and is listed with the status `unreadable`. CompressAI-Trainer's runs
    are listed too.

    Args:
        root: The folder to search, at any depth.

    Returns:
        One `RunSummary` for each run.

    Raises:
        InputError: If `root` is not a folder.
    """
    root = typed_path(root)
    if not root.is_dir():
        raise InputError(f"there is no folder {root}. Name the `root` of your runs.")
    runs = []
    configs: dict[str, dict[str, Any]] = {}
    for folder in find_runs(root, also_trainers=True):
        if is_summary(folder):
            continue
        name = str(folder.path.relative_to(root)) if folder.path != root else root.resolve().name
        try:
            config = stored_settings(folder)
            runs.append(_summary(name, folder, config))
        except (InputError, OSError) as error:  # one bad run must not hide the others
            warn(str(error))
            runs.append(RunSummary(name, folder.path, "unreadable"))
            continue
        if config:
            configs[name] = settings(config)
    apart = dict(zip(configs, distinctions(list(configs.values())), strict=True))
    return [replace(run, differences=apart.get(run.name, {})) for run in runs]


def find_runs(root: Path, also_trainers: bool = False) -> Iterator[RunFolder]:
    """Yield our runs at or under `root` in order of name, and perhaps CompressAI-Trainer's too."""
    for folder, subfolders, files in os.walk(root):
        # A folder with an Aim repo of its own is a separate root, as `dry-runs` is.
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name[0] != "." and name != "dry-runs" and not Path(folder, name, ".aim").exists()
        )
        if "run.json" in files:
            subfolders.clear()
            yield RunFolder(folder)
        elif also_trainers and isinstance(run := folder_at(folder), TrainerRun):
            subfolders.clear()
            yield run


def is_study(folder: Path) -> bool:
    """Return whether a folder holds a study's record, sound or not."""
    return (folder / STUDY_FILE).exists()


def is_summary(folder: RunFolder) -> bool:
    """Return whether a folder holds a study's or a search's own Aim run, and no trained one."""
    above = folder.path.parent
    return folder.path.name == SUMMARY and (is_study(above) or (above / SEARCH_FILE).exists())


def stored_config(folder: RunFolder) -> dict[str, Any]:
    """Return the run's `config.yaml` as plain data, without importing anything that it names.

    A run that was made from Python has no config, and gives an empty dict.
    """
    return read_file(folder.config, expand=False).data if folder.config.exists() else {}


def stored_settings(folder: RunFolder) -> dict[str, Any]:
    """Return the run's config or, for a run from Python, what it was given, in a config's keys."""
    if isinstance(folder, TrainerRun):
        return folder.settings
    return stored_config(folder) | stored_digests(folder) or folder.record.get("given", {})


def stored_digests(folder: RunFolder) -> dict[str, Any]:
    """Return the digests of a run's private values, as a key to add to its config."""
    record = folder.read_record()
    return {DIGESTS: record[DIGESTS]} if DIGESTS in record else {}


def label_of(folder: RunFolder, config: dict[str, Any]) -> str | None:
    """Return a run's `label`. Its record has one that was changed after it had finished."""
    label = folder.record.get("label", config.get("label"))
    return None if label is None else str(label)


def _summary(name: str, folder: RunFolder, config: dict[str, Any]) -> RunSummary:
    record = folder.read_record()
    status = record.get("status", "unreadable")
    if status == "running" and not folder.is_claimed():
        status = "killed"
    step, best = record.get("step", 0), record.get("best")
    label = label_of(folder, config)
    return RunSummary(name, folder.path, status, step, best, record.get("updated"), label=label)
