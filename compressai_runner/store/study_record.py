"""A study's `study.json`, which says what its folder's runs were last asked to be."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from statistics import multimode
from typing import Any

from compressai_runner.config import grid
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import STUDY_FILE, SUMMARY, is_study, stored_config
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import DamagedRecord, is_blank, read_versioned, write_json

FORMAT_VERSION = 2

_SUBFOLDERS = ("logs", "results", "report", SUMMARY)


@dataclass(frozen=True)
class StudyRecord:
    """Holds a study's grid as its last sweep had it."""

    folder: Path
    sweep: dict[str, Any]
    #: The swept key that varies along a curve.
    rate: str
    #: The swept values of the variant that the others are compared with, without the seed.
    baseline: grid.Values
    #: The steps or epochs that each member is to train for, by its label, in the grid's order.
    lengths: dict[str, int]
    #: The name of each member's folder, where that is not its label.
    folders: dict[str, str] = field(default_factory=dict)
    #: The names that the user has given to variants, by the `grid.label` of their values.
    names: dict[str, str] = field(default_factory=dict)
    #: What the curves are compared with. None leaves that to each set's medium.
    anchors: list[str] | None = None
    across_protocols: bool = False

    def folder_of(self, label: str) -> Path:
        return self.folder / self.folders.get(label, label)

    def variants(self) -> dict[str, grid.Values]:
        """Return each member's swept values other than the rate and the seed, by its label."""
        return variants_of(self.sweep, self.rate)

    def places(self) -> dict[str, str]:
        """Return what each member shares with its other seeds, by its label."""
        points = grid.points(self.sweep)
        return {grid.label(p): f"{self.folder.name}/{grid.label(p | {'seed': 0})}" for p in points}

    def write(self) -> None:
        facts = {key: value for key, value in asdict(self).items() if key != "folder"}
        facts["members"] = [*self.lengths]
        write_json(self.folder / STUDY_FILE, {"format_version": FORMAT_VERSION, **facts})


def read_study(folder: Path) -> StudyRecord | None:
    """Read the record of a study's folder, or return None if the folder is no study."""
    if not is_study(folder):
        return None
    file = folder / STUDY_FILE
    damaged = f"{file} is not a study's record. If it is damaged, `sweep` writes it again."
    record = read_versioned(file, FORMAT_VERSION, damaged)
    try:
        record = record if "lengths" in record else _completed(record["sweep"], folder)
        keys = [each.name for each in fields(StudyRecord) if each.name in record]
        return StudyRecord(folder, **{key: record[key] for key in keys})
    except (KeyError, TypeError, AttributeError):
        raise DamagedRecord(damaged) from None


def earlier_record(folder: Path) -> StudyRecord | None:
    """Return a folder's record, if it has a sound one. Refuse a folder that is not for a study."""
    record = None
    if RunFolder(folder).record_file.exists():
        raise InputError(f"{folder} holds a single run. Give the study another name (name=...).")
    try:
        record = read_study(folder)
        if not record and (taken := [name for name in _SUBFOLDERS if (folder / name).exists()]):
            raise InputError(f"{folder} holds {taken[0]}, but is not a study. Use another name.")
    except DamagedRecord:
        file = folder / STUDY_FILE
        if not is_blank(file) and not any(folder.glob("*/run.json")):
            raise InputError(f"{file} is not a study's record. Use another name.") from None
        warn(f"{file} is damaged, and is written again from the config")
    return record


def length_of(config: Mapping[str, Any]) -> int:
    """Return the steps or epochs for which a config trains."""
    return config.get("steps") or config.get("epochs") or 1


def variants_of(sweep: dict[str, Any], rate: str) -> dict[str, grid.Values]:
    """Return the swept values other than the rate and the seed, by each point's label."""
    return {
        grid.label(values): {key: values[key] for key in values if key not in (rate, "seed")}
        for values in grid.points(sweep)
    }


def _completed(sweep: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Work out what a record that holds only the grid leaves unsaid.

    A member's length is the commonest among those of its variant that start as it does, since a
    warm start is shorter than its parent.
    """
    rate = next((key for key in ("task.lmbda", "task.target_bpp") if key in sweep), "task.lmbda")
    variants = variants_of(sweep, rate)
    alike: dict[tuple[str, str | None], dict[str, int]] = defaultdict(dict)
    for label, variant in variants.items():
        config = stored_config(RunFolder(folder / label))
        alike[grid.label(variant), config.get("init_from")][label] = length_of(config)
    lengths = dict.fromkeys(variants, 1)
    for found in alike.values():
        trained = [length for label, length in found.items() if (folder / label).exists()]
        lengths |= dict.fromkeys(found, min(multimode(trained), default=1))
    baseline = next(iter(variants.values()))
    return {"sweep": sweep, "rate": rate, "baseline": baseline, "lengths": lengths}
