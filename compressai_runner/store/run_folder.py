"""A run's folder, which holds the complete record of the run. Trackers only mirror it."""

import contextlib
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from compressai_runner.support.errors import InputError
from compressai_runner.support.files import claimed, read_versioned, slug, typed_path, write_json

FORMAT_VERSION = 1

_CHECKPOINTS = ("checkpoints/last.pt", "checkpoints/best.pt")
_RUN_FILES = ("config.yaml", "metrics.jsonl", "train.log", *_CHECKPOINTS)


class RunFolder:
    """The paths of a run's files, and the run's record in `run.json`."""

    def __init__(self, path: str | Path) -> None:
        self.path = typed_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.pt"
        self.previous = self.checkpoints / "previous.pt"
        self.best = self.checkpoints / "best.pt"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        #: The content of run.json; empty for a new run.
        self.record: dict[str, Any] = {}

    def read_record(self) -> dict[str, Any]:
        if (file := self.path / "run.json").exists():
            cure = f"Go on under another name, with load_from={self.path}."
            self.record = read_versioned(file, FORMAT_VERSION, f"{file} is damaged. {cure}")
        elif taken := [name for name in _RUN_FILES if (self.path / name).exists()]:
            raise InputError(f"{self.path} holds {taken[0]}, but is not a run. Use another name.")
        return self.record

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other processes inside the block, and read its record."""
        self.read_record()  # refuses a folder that is not a run before a lock file is put in it
        with claimed(self.path, "process"):
            self.read_record()
            yield

    def note(self, **facts: Any) -> None:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        first = {"format_version": FORMAT_VERSION, "name": self.path.resolve().name, "created": now}
        self.record = first | self.record | facts | {"updated": now}
        write_json(self.path / "run.json", self.record)

    @property
    def has_results(self) -> bool:
        """Return whether the run has logged metrics, recorded a step or saved a checkpoint.

        A run that failed before its first step has not, and may start again from scratch.
        """
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or bool(self.record.get("step")) or any(self.checkpoints.glob("*.pt"))

    @property
    def provenance(self) -> Path:
        return self.path / "provenance" / str(self.record["attempt"])

    def result(self, loader: str) -> Path:
        return self.path / "eval" / f"{loader}.json"

    def reference(self, loader: str, codec: str) -> Path:
        return self.path / "eval" / "references" / loader / f"{slug(codec)}.json"
