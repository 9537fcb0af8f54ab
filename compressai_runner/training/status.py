"""Says how a run is doing, in run.json and to the loggers alike."""

import contextlib
from typing import Any

from compressai_runner.support import console
from compressai_runner.support.errors import cause_of, is_out_of_memory
from compressai_runner.support.secrets import redact
from compressai_runner.training.runner_type import Runner

_TRAINING_ADVICE = (
    "Lower the training loader's batch_size and raise `accumulate` by the same factor, lower its "
    "crop, or set engine.precision=bf16."
)
_HELD_OUT_ADVICE = (
    "Give validation loaders a crop, or use smaller images: inference codes them whole."
)


class Status:
    """The runner's part that keeps its status, error, rollbacks and changes of source."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.facts: dict[str, Any] = {}

    def begin(self) -> None:
        """Start an attempt. One that only scores a run leaves that run's status as it is."""
        runner = self._runner
        record = runner.folder.record if runner.folder else {}
        usual: dict[str, Any] = {"status": "finished", "error": None}
        usual |= {"rollbacks": [], "source_changes": []}
        self.facts = {key: record.get(key, value) for key, value in usual.items()}
        self.update(**{"status": "running", "error": None} if runner._trains else {})

    def update(self, **facts: Any) -> None:
        """Change some of the facts. Only the main rank keeps any."""
        if not self.facts:
            return
        self.facts |= facts
        try:
            if folder := self._runner.folder:
                folder.note(**self.facts)
        finally:  # a tracker may be all that can still be written to
            self._runner._log.log_status(self.facts)

    def note_failure(self, error: BaseException) -> None:
        """Record that an error or a signal has ended the run."""
        runner = self._runner
        if is_out_of_memory(error):
            in_training = runner.is_train_loader or runner.loader_key is None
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
