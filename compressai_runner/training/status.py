"""Says how a run is doing, in run.json and to the loggers alike."""

import contextlib
from typing import Any

from compressai_runner.support import console
from compressai_runner.support.errors import cause_of, is_out_of_memory
from compressai_runner.support.secrets import redact
from compressai_runner.training.state import RunState
from compressai_runner.training.superlogger import Superlogger

_TRAINING_ADVICE = (
    "Lower the training loader's batch_size and raise `accumulate` by the same factor, lower its "
    "crop, or set engine.precision=bf16."
)
_HELD_OUT_ADVICE = (
    "Give validation loaders a crop, or use smaller images: inference codes them whole."
)


class Status:
    """Keeps a run's status, error, rollbacks and changes of source."""

    def __init__(self, state: RunState, log: Superlogger) -> None:
        self._state, self._log = state, log
        self.facts: dict[str, Any] = {}

    def begin(self, trains: bool) -> None:
        """Start an attempt. One that only scores a run leaves that run's status as it is."""
        folder = self._state.folder
        record = folder.record if folder else {}
        if trains and folder and not folder.last.exists():
            record = {}  # it starts again, so nothing that befell an earlier attempt is its own
        usual: dict[str, Any] = {"status": "finished", "error": None}
        usual |= {"rollbacks": [], "source_changes": []}
        self.facts = {key: record.get(key, value) for key, value in usual.items()}
        if trains:
            self.facts |= {"status": "running", "error": None}
        self.update()

    def update(self, **facts: Any) -> None:
        """Change some of the facts. Only the main rank keeps any."""
        if not self.facts:
            return
        self.facts |= facts
        try:
            if folder := self._state.folder:
                folder.note(**self.facts)
        finally:  # a tracker may be all that can still be written to
            self._log.log_status(self.facts)

    def note_changes(self, files: list[str], trains: bool) -> None:
        """Warn of the files that differ from a checkpoint's and, if the run trains, record them."""
        step, folder, changes = self._state.step, self._state.folder, self.facts["source_changes"]
        console.warn(
            f"{console.listed(files)} {'have' if files[1:] else 'has'} changed since step {step} "
            "was saved. The run goes on with the new code, and shares no curve with runs of one "
            "code"
        )
        is_known = any((each["step"], each["files"]) == (step, files) for each in changes)
        if trains and folder and not is_known:
            change = {"attempt": folder.record["attempt"], "step": step, "files": files}
            self.update(source_changes=[*changes, change])

    def note_failure(self, error: BaseException) -> None:
        """Record that an error or a signal has ended the run."""
        if is_out_of_memory(error):
            in_training = self._state.is_train_loader or self._state.loader_key is None
            console.warn(f"out of memory. {_TRAINING_ADVICE if in_training else _HELD_OUT_ADVICE}")
        if self.facts.get("status") != "running":
            return
        with contextlib.suppress(OSError):
            if not isinstance(error, Exception):
                self.update(status="interrupted")
                return
            text = cause_of(error)
            console.record(f"failed: {text}")
            self.update(status="failed", error=redact(text))
