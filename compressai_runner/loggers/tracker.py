"""What the loggers for Comet, MLflow and W&B share: one run there for each run's folder."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from compressai_runner.loggers.aim_repo import record_at
from compressai_runner.loggers.base import Logger, Place, artifact_bytes
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.files import relative_name


class Link:
    """Keeps the key of a folder's run in a tracker, under the tracker's name in `run.json`."""

    def __init__(self, tracker: str, folder: RunFolder | None, state: dict[str, Any]) -> None:
        self._tracker, self._folder = tracker, folder
        #: The run to go on with. A copy of another run's folder has none.
        self.key: str | None = None
        if folder:
            known = folder.record.get(tracker) or state
            former, key = Path(known.get("folder", "")), known.get("key")
            is_taken = key and record_at(former).get(tracker, {}).get("key") == key
            self.key = None if is_taken and not former.samefile(folder.path) else key

    def remember(self, key: str) -> None:
        self.key = key
        if self._folder:
            self._folder.note(**{self._tracker: self.state_dict()})

    def state_dict(self) -> dict[str, Any]:
        if not (self.key and self._folder):
            return {}
        return {"key": self.key, "folder": str(self._folder.path.resolve())}


class Tracker(Logger):
    """A logger that opens its tracker's run when ours starts. The flags are Catalyst's."""

    name: ClassVar[str]

    def __init__(self, log_batch_metrics: bool, log_epoch_metrics: bool) -> None:
        super().__init__()
        self._log_batch_metrics, self._log_epoch_metrics = log_batch_metrics, log_epoch_metrics
        self._status = "running"

    def join_run(self, runner: Any, state: dict[str, Any]) -> None:
        self._link = Link(self.name, runner.folder, state)
        title = runner.folder.path.resolve().name if runner.folder else None
        self._link.remember(self.open_run(self._link.key, title))

    def open_run(self, key: str | None, title: str | None) -> str:
        """Go on with the run of this key, or else start one with this title. Return its key."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return self._link.state_dict()

    def log_status(self, status: dict[str, Any], runner: Any) -> None:
        self._status = status["status"]

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        if self.log_batch_metrics if per == "step" else self.log_epoch_metrics:
            self.log_scalars(metrics, "batch" if per == "step" else "epoch", place)

    def log_scalars(self, metrics: dict[str, float], scope: str, place: Place) -> None:
        """Log a row under the names that Catalyst's logger gives. `scope` is `batch` or `epoch`."""
        raise NotImplementedError


@contextlib.contextmanager
def as_file(tag: str, artifact: object, path: str | None) -> Iterator[Path]:
    """Yield a passing file that has an artifact's content, and the last part of its tag as name."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, relative_name(tag).name)
        if path:
            file.symlink_to(Path(path).resolve())
        else:
            file.write_bytes(artifact_bytes(artifact))
        yield file
