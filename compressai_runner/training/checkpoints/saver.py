"""Writes a run's checkpoints into its folder, and restores them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compressai_runner.store.checkpoint import Checkpoint, write_checkpoint
from compressai_runner.store.kept_code import KEY
from compressai_runner.support.console import say
from compressai_runner.training.checkpoints.data_changes import changed_held_out
from compressai_runner.training.checkpoints.snapshots import Snapshots
from compressai_runner.training.components import Components
from compressai_runner.training.guard.guard import Guard
from compressai_runner.training.hooks import Extensions
from compressai_runner.training.state import RunState
from compressai_runner.training.status import Status
from compressai_runner.training.superlogger import Superlogger


class Checkpoints:
    """Saves and restores when it is told to. Every rank calls it, and the main one writes."""

    def __init__(
        self,
        state: RunState,
        components: Components,
        extensions: Extensions,
        snapshots: Snapshots,
        guard: Guard,
        log: Superlogger,
        status: Status,
    ) -> None:
        self._state, self._components, self._extensions = state, components, extensions
        self.snapshots, self._guard, self._log, self._status = snapshots, guard, log, status
        #: What each checkpoint of this attempt says of its stage, its data, settings and code.
        self.facts: dict[str, Any] = {}
        #: Gives what the checkpoint and run.json say about the speed-ups in use.
        self.speedup_record: Callable[[], dict[str, Any]] = dict
        self.restart_clock()

    # When to save.

    def restart_clock(self) -> None:
        self._saved_at, self._saved_step = time.monotonic(), self._state.step

    def is_due(self) -> bool:
        """Return whether `checkpoint_minutes` have passed, on any rank."""
        minutes = (time.monotonic() - self._saved_at) / 60
        return self._components.engine.any_rank(minutes >= self._state.settings.checkpoint_minutes)

    @property
    def has_unsaved_steps(self) -> bool:
        return self._state.step != self._saved_step

    # Saving.

    def save(self) -> None:
        """Write `last.pt`."""
        if self._state.logdir is not None:
            self._write_last(self._rank_states())

    def save_alone(self) -> None:
        """Write `last.pt` after an error in mid-step, when the other ranks may be anywhere."""
        self._write_last([self.snapshots.rank_state()], after_error=True)

    def save_as_healthy(self) -> None:
        """Write a checkpoint only to roll back to, of which no extension hears."""
        ranks = self._rank_states()
        if folder := self._state.folder:
            checkpoint = self._capture(ranks, with_hooks=False)
            write_checkpoint(folder.healthy_at(self._state.step), checkpoint)

    def _rank_states(self) -> list[dict[str, Any]]:
        self._guard.watchdog.read()  # its state holds only the losses that it has read
        return self._components.engine.from_all_ranks(self.snapshots.rank_state())

    def _capture(self, ranks: list[dict[str, Any]], with_hooks: bool = True) -> Checkpoint:
        self._log.wait_for("flush_log")
        loggers = {"loggers": self._log.state_dict()}
        checkpoint = self.snapshots.capture(ranks, self._log.hparams, with_hooks)
        return checkpoint | loggers | self.facts | self.speedup_record()

    def _write_last(self, ranks: list[dict[str, Any]], **facts: Any) -> None:
        state, folder = self._state, self._state.folder
        if folder is None:
            return
        write_checkpoint(folder.last, self._capture(ranks) | facts, keep_as=folder.previous)
        self._guard.recovery.keep_files(folder.last)
        self._extensions.call("after_checkpoint", folder.last)
        stage = {"stage": self.facts["stage"]["name"]} if "stage" in self.facts else {}
        noted = stage | self.speedup_record() | {KEY: state.code_digest}
        folder.note(step=state.step, epoch=state.epoch_step, **noted)

    # Restoring.

    def restore(self, checkpoint: Checkpoint, source: Path | None) -> None:
        """Restore a checkpoint, without the scores of held-out loaders that have changed since."""
        self.snapshots.restore(checkpoint, source)
        if not self._components.trains:
            return
        for name in changed_held_out(self._components.loaders, checkpoint, self.facts):
            since = f"since step {self._state.step}"
            say(f"{name} has changed {since}, so its scores are compared from here on.")
            self._guard.watchdog.histories.pop(name, None)
            self.snapshots.forget_scores(name)

    def go_back_to(self, checkpoint: Checkpoint) -> None:
        """Restore a healthy checkpoint in mid-run, as a resumed run would find it."""
        folder = self._state.folder
        self.snapshots.freeze_as_at_start()
        self.restore(checkpoint, folder.healthy_at(checkpoint["step"]) if folder else None)

    def save_restored(self, checkpoint: Checkpoint) -> None:
        """After a rollback, drop what was logged since the checkpoint, and write `last.pt`."""
        folder = self._state.folder
        self._log.rewind(checkpoint["loggers"])
        self.save()
        self.restart_clock()
        self._status.update(rollbacks=self._guard.recovery.rollbacks)
        self._state.started_from = self._components.engine.from_main(folder and folder.last)
