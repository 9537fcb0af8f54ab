"""Writes a run's checkpoints into its folder."""

from pathlib import Path
from typing import Any

from compressai_runner.store.checkpoint import Checkpoint, write_checkpoint
from compressai_runner.store.kept_code import KEY
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import describe
from compressai_runner.training import state
from compressai_runner.training.runner_type import Runner


class Saver:
    """The runner's part that writes checkpoints. Every rank calls it, and the main one writes."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: What each checkpoint of this attempt says of its stage, its data, settings and code.
        self.facts: dict[str, Any] = {}

    def save(self) -> None:
        """Write `last.pt`."""
        if self._runner._logdir is not None:
            self._write_last(self._rank_states())

    def save_aside(self, path: Path | None) -> None:
        """Write a checkpoint for the runner's own use, of which no extension hears."""
        ranks = self._rank_states()
        if path is not None:
            write_checkpoint(path, self._capture(ranks, with_hooks=False))

    def save_before_leaving(self, cause: str) -> None:
        """Write `last.pt` as the run stops, and say so."""
        runner = self._runner
        if runner._logdir is not None:
            runner.save_checkpoint()
            runner.engine.any_rank(False)  # torchrun ends all ranks as soon as one has left
            say(f"Stopped by {cause}, and saved at step {runner.step}. Run it again to go on.")

    def save_after_error(self, is_whole: bool) -> None:
        """Try to save, and only warn if that fails too, so that the first error is the one seen.

        Unless the state `is_whole`, the other ranks may be anywhere, and are left out.
        """
        try:
            if is_whole:
                self.save_before_leaving("an error")
            else:
                self._runner._loop.undo_open_step()
                self._write_last([state.rank_state(self._runner)], after_error=True)
        except Exception as failure:
            warn(f"no checkpoint could be saved after the error: {describe(failure)}")

    def _rank_states(self) -> list[dict[str, Any]]:
        self._runner._watchdog.read()
        return self._runner.engine.from_all_ranks(state.rank_state(self._runner))

    def _capture(self, ranks: list[dict[str, Any]], with_hooks: bool = True) -> Checkpoint:
        runner = self._runner
        runner.flush_log()
        loggers = {"loggers": runner._log.state_dict()}
        checkpoint = state.capture(runner, ranks, with_hooks)
        return checkpoint | loggers | self.facts | runner._speedup_record()

    def _write_last(self, ranks: list[dict[str, Any]], **facts: Any) -> None:
        runner, folder = self._runner, self._runner.folder
        if folder is None:
            return
        write_checkpoint(folder.last, self._capture(ranks) | facts, keep_as=folder.previous)
        runner._recovery.keep_files(folder.last)
        runner.extensions.call("after_checkpoint", folder.last)
        stage = {"stage": self.facts["stage"]["name"]} if "stage" in self.facts else {}
        noted = stage | runner._speedup_record() | {KEY: runner._session.start.code.digest}
        folder.note(step=runner.step, epoch=runner.epoch_step, **noted)
