"""A run's folder that CompressAI-Trainer wrote, read as one of ours. Nothing is written into it."""

import contextlib
import functools
import math
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from compressai_runner.config import defaults
from compressai_runner.config.loading import resolve
from compressai_runner.config.reading import Layer
from compressai_runner.config.trainer import composing
from compressai_runner.config.trainer.translating import RESUMES, translate
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

TOOL = "CompressAI-Trainer"
Row = dict[str, float]


def folder_at(path: str | Path) -> RunFolder:
    """Return the run in a folder, whichever of the two tools has trained it."""
    return TrainerRun(path) if composing.is_run(typed_path(path)) else RunFolder(path)


class TrainerRun(RunFolder):
    """Its settings are translated from its config, and its record is worked out from its logs."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path)
        # Catalyst names the files after its callback's `mode`.
        self._mode = "model" if (self.checkpoints / "model.last.pth").exists() else "runner"
        self.last = self.checkpoints / f"{self._mode}.last.pth"
        #: The `meta` of each data set, and the version of CompressAI, which holds a lab's models.
        self.meta: dict[str, dict[str, Any]] = {}
        self.version: str | None = None

    def holds(self, file: Path) -> bool:
        """Return whether a file is one of its checkpoints, and was not just put beside them."""
        return file.absolute().match(f"checkpoints/{self._mode}.*.pth")

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Its config in our keys. What has no counterpart is under `runner`, to tell runs apart."""
        keys = composing.read(self.path / composing.STORED)
        self.meta = {name: keys["dataset"][name]["meta"].rest() for name in keys["dataset"]}
        git = keys["env"]["git"]["compressai"]
        self.version = git.take("version") or git.take("hash")
        keys.refused.clear()
        data = translate(keys)
        if not isinstance(data["model"]["type"], str):
            raise InputError(f"{self.path / composing.STORED} has no model.name. Add it.")
        runner = {"type": TOOL, "experiment": data.get("name")}
        for key, refusal in keys.refused.items():
            if refusal.reason != RESUMES:  # a resumed run stays on its curve
                runner[key] = str(refusal.value).replace("$", "")
        own = {"model": data["model"], "runner": runner}
        with contextlib.suppress(InputError):  # its weights can be scored all the same
            lowest = Layer({"name": self.path.resolve().name, **defaults.CONFIG}, {"": TOOL})
            data = resolve(self.path, [lowest, Layer(data)]).data
        return data | own

    def read_record(self) -> dict[str, Any]:
        settings, epochs = self.settings, self.epochs
        length = self.meta.get("train", {}).get("steps_per_epoch")
        length = length if isinstance(length, int) else 1
        last, planned = max(epochs, default=0), settings["epochs"]
        has_ended = (isinstance(planned, int) and last >= planned) or self._has_stopped_early()
        changed = max(file.stat().st_mtime for file in self.path.glob("*/*") if file.exists())
        self.record = {
            "status": "finished" if has_ended else "interrupted",
            "step": last * length,
            "label": settings["runner"]["experiment"],
            "updated": datetime.fromtimestamp(changed, timezone.utc).isoformat(timespec="seconds"),
        }
        if readings := [each for each in self._readings("best") if math.isfinite(each[0])]:
            _, epoch, value = min(readings)
            metric = settings["callbacks"]["best"]["monitor"]
            self.record["best"] = {"metric": metric, "value": value}
            self.record["best"]["step"] = epoch * length
            # Catalyst's `best.pth` holds the last weights.
            self.best = self.checkpoints / f"{self._mode}.{epoch:04}.pth"
        return self.record

    @functools.cached_property
    def epochs(self) -> dict[int, dict[str, Row]]:
        """What it has logged, by epoch and loader."""
        found: dict[int, dict[str, Row]] = {}
        for file in self.path.glob("engine/csv_logger/[!._]*.csv"):
            names: list[str] = []
            # A kill may have cut the last line, and each resume writes the headings again.
            for line in file.read_text("utf-8", "replace").split("\n")[:-1]:
                if line.startswith("step,"):
                    names = line.split(",")
                with contextlib.suppress(ValueError, KeyError, OverflowError):
                    row = dict(zip(names, map(float, line.split(",")), strict=True))
                    found.setdefault(int(row["step"]), {})[file.stem] = row
        return dict(sorted(found.items()))

    def _readings(self, callback: str) -> list[tuple[float, int, float]]:
        """Return the badness, the epoch and the value of each reading of a callback's metric."""
        spec = self.settings["callbacks"].get(callback) or {}
        loader, _, name = str(spec.get("monitor")).partition(".")
        sign = -1 if spec.get("mode") == "max" else 1
        rows = ((epoch, each.get(loader, {})) for epoch, each in self.epochs.items())
        return [(sign * row[name], epoch, row[name]) for epoch, row in rows if name in row]

    def _has_stopped_early(self) -> bool:
        """Return whether its early stop was due at the end of the logs, which record no stop."""
        spec, to_beat, waited = self.settings["callbacks"].get("early_stop") or {}, math.inf, 0
        if not all(isinstance(spec.get(key), int | float) for key in ("patience", "min_delta")):
            return False
        for badness, *_ in self._readings("early_stop"):
            waited += 1
            if badness <= to_beat - spec["min_delta"]:
                to_beat, waited = badness, 0
        return waited >= spec["patience"]
