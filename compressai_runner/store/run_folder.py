"""The run's folder, which is the truth about a run. Trackers are views of it."""

import contextlib
import json
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from compressai_runner.support.errors import InputError, from_newer_release
from compressai_runner.support.files import claimed, typed_path, write_json

FORMAT_VERSION = 1

_OURS = ("config.yaml", "metrics.jsonl", "train.log", "checkpoints/last.pt", "checkpoints/best.pt")


class RunFolder:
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
        file = self.path / "run.json"
        if not file.exists():
            if taken := [name for name in _OURS if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} holds {taken[0]}, but is not a run. Use another name."
                )
            return self.record
        try:
            self.record = json.loads(file.read_bytes())
            newer = self.record["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{file} is damaged. Go on under another name, with load_from={self.path}."
            ) from None
        if newer:
            raise InputError(from_newer_release(self.path))
        return self.record

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out."""
        self.read_record()  # before the lock file goes into a folder that may not be ours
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
        """False for a run that failed before its first step, which may start anew."""
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or bool(self.record.get("step")) or any(self.checkpoints.glob("*.pt"))

    @property
    def provenance(self) -> Path:
        return self.path / "provenance" / str(self.record["attempt"])

    def result(self, loader: str) -> Path:
        return self.path / "eval" / f"{loader}.json"

    def reference(self, loader: str, codec: str) -> Path:
        return self.path / "eval" / "references" / loader / f"{codec.lower()}.json"
