"""The runs under a folder, read from their own files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compressai_runner.config.difference import distinctions, settings
from compressai_runner.config.reading import read_file
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

#: The folder of a study's own Aim run, which holds curves and trains nothing.
SUMMARY = "summary"


@dataclass(frozen=True)
class RunSummary:
    """One line of `compressai-runner runs`."""

    name: str
    path: Path
    #: running, finished, interrupted, failed, killed or unreadable.
    status: str
    #: That of the last checkpoint.
    step: int = 0
    #: The `metric`, `value` and `step` of best.pt.
    best: dict[str, Any] | None = None
    updated: str | None = None
    #: The config keys in which it differs from the other runs listed.
    differences: dict[str, Any] = field(default_factory=dict)


def list_runs(root: str | Path = "runs") -> list[RunSummary]:
    """Every run under `root`, by name."""
    root = typed_path(root)
    if not root.is_dir():
        raise InputError(f"there is no folder {root}. Name the `root` of your runs.")
    runs = []
    configs: dict[str, dict[str, Any]] = {}
    for folder in find_runs(root):
        if folder.path.name == SUMMARY and (folder.path.parent / "study.json").exists():
            continue
        name = str(folder.path.relative_to(root)) if folder.path != root else root.resolve().name
        try:
            config = stored_config(folder)
            runs.append(_summary(name, folder))
        except (InputError, OSError) as error:  # one bad run must not hide the others
            warn(str(error))
            runs.append(RunSummary(name, folder.path, "unreadable"))
        else:
            configs |= {name: settings(config)} if config else {}
    apart = dict(zip(configs, distinctions(list(configs.values())), strict=True))
    return [replace(run, differences=apart.get(run.name, {})) for run in runs]


def find_runs(root: Path) -> Iterator[RunFolder]:
    for folder, subfolders, files in os.walk(root):
        # A folder with an Aim repo of its own is another root, as that of the dry runs is.
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name[0] != "." and name != "dry-runs" and not Path(folder, name, ".aim").exists()
        )
        if "run.json" in files:
            subfolders.clear()
            yield RunFolder(folder)


def stored_config(folder: RunFolder) -> dict[str, Any]:
    """As plain data: nothing that it names is imported. A run made from Python has none."""
    return read_file(folder.config).data if folder.config.exists() else {}


def _summary(name: str, folder: RunFolder) -> RunSummary:
    record = folder.read_record()
    status = record.get("status", "unreadable")
    if status == "running" and not _is_claimed(folder):
        status = "killed"
    step, best = record.get("step", 0), record.get("best")
    return RunSummary(name, folder.path, status, step, best, record.get("updated"))


def _is_claimed(folder: RunFolder) -> bool:
    """Tests the lock without taking it, which could turn away a run that is just starting."""
    try:
        with (folder.path / ".lock").open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False
