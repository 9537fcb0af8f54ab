"""A run's folder, which holds the complete record of the run. Trackers only mirror it."""

import contextlib
import json
import os
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from compressai_runner.config.trainer import composing
from compressai_runner.store.lost_record import facts_in
from compressai_runner.support.console import warn
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import (
    DamagedRecord,
    claimed,
    duplicate,
    is_blank,
    read_versioned,
    slug,
    typed_path,
    write_json,
)

FORMAT_VERSION = 1

_CHECKPOINTS = ("checkpoints/last.pt", "checkpoints/best.pt")
_RUN_FILES = ("config.yaml", "metrics.jsonl", "train.log", *_CHECKPOINTS)
# The locks that this process holds. A test would not show them, and would end them.
_held: set[tuple[int, ...]] = set()


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class RunFolder:
    """The paths of a run's files, and the run's record in `run.json`."""

    def __init__(self, path: str | Path) -> None:
        self.path = typed_path(path)
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.pt"
        self.previous = self.checkpoints / "previous.pt"
        self.best = self.checkpoints / "best.pt"
        self.healthy = self.checkpoints / "healthy"
        self.code = self.path / "code"
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.record_file = self.path / "run.json"
        self.lock = self.path / ".lock"
        #: The content of run.json; empty for a new run.
        self.record: dict[str, Any] = {}
        self._is_rebuilt = False

    def read_record(self) -> dict[str, Any]:
        """Read run.json. If it is lost, work it out from the checkpoints, for `note` to write."""
        file = self.record_file
        taken = [name for name in _RUN_FILES if (self.path / name).exists()]
        if not file.exists() and not taken:
            return self.record
        foreign = f"{self.path} holds {[*taken, file.name][0]}, but is not a run. Use another name."
        try:
            self.record = read_versioned(file, FORMAT_VERSION, foreign)
        except (FileNotFoundError, DamagedRecord):
            facts = facts_in(self.path, self.checkpoints_to_resume())
            if not facts and not is_blank(file):
                raise InputError(foreign) from None
            self.record, self._is_rebuilt = self._first_facts() | facts, True
        return self.record

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other processes inside the block, and read its record."""
        if composing.is_run(self.path):
            raise InputError(f"{self.path} is a run of CompressAI-Trainer. Use another name.")
        self.read_record()  # refuses a folder that is not a run before a lock file is put in it
        if self._lock_key() in _held:
            raise InputError(f"this process is working on {self.path} already. Use another name.")
        refusal = f"another process is working on {self.path}. Wait for it, or use another name."
        with claimed(self.lock, refusal):
            _held.add(key := self._lock_key())
            try:
                self.read_record()
                yield
            finally:
                _held.discard(key)

    def is_claimed(self) -> bool:
        """Return whether a process holds the folder's lock.

        The lock is only tested, since taking it could make a run that is just starting fail.
        """
        try:
            if self._lock_key() in _held:
                return True
            with self.lock.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    def _lock_key(self) -> tuple[int, ...]:
        if not os.path.exists(self.lock):
            return ()
        found = self.lock.stat()
        return os.getpid(), found.st_dev, found.st_ino

    def note(self, **facts: Any) -> None:
        file = self.record_file
        if self._is_rebuilt:
            self._is_rebuilt = False
            warn(f"{file} was damaged or missing, and is rebuilt from the run's other files")
            if file.exists() and not is_blank(file):
                duplicate(file, file.with_name("run.json.damaged"))
        self.record = self._first_facts() | self.record | facts | {"updated": _now()}
        write_json(file, without_values(self.record))

    def _first_facts(self) -> dict[str, Any]:
        name = self.path.resolve().name
        return {"format_version": FORMAT_VERSION, "name": name, "created": _now()}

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

    def checkpoints_to_resume(self) -> list[Path]:
        """Return the checkpoints that the run may go on from, in the order in which to try them."""
        return [self.last, self.previous, self.best]

    def healthy_at(self, step: int) -> Path:
        return self.healthy / f"{step}.pt"

    def result(self, loader: str) -> Path:
        return self.path / "eval" / f"{loader}.json"

    def earlier_result(self, loader: str, fingerprint: str) -> Path:
        return self.path / "eval" / "earlier" / f"{loader}-{fingerprint[:12]}.json"

    def results(self) -> Iterator[tuple[str, Path]]:
        """Yield the loader and file of each latest result, then of those on earlier images."""
        for file in sorted(self.path.glob("eval/[!.]*.json")):
            yield file.stem, file
        for file in sorted(self.path.glob("eval/earlier/[!.]*.json")):
            yield file.stem.rpartition("-")[0], file

    def logged_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of its metrics so far, without any line that a kill has cut."""
        with contextlib.suppress(FileNotFoundError), self.metrics.open(errors="replace") as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    yield json.loads(line)

    def reference(self, loader: str, codec: str) -> Path:
        return self.path / "eval" / "references" / loader / f"{slug(codec)}.json"
