"""Keeps a run's healthy checkpoints, and goes back to one when the run has diverged."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.config.schema import DivergenceConfig, validate
from compressai_runner.store.checkpoint import Checkpoint, read_checkpoint
from compressai_runner.support.console import plural, say, warn
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.files import duplicate
from compressai_runner.training import state
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.watchdog import Diverged

_CHECKPOINTS_KEPT = 2
_LR_FACTOR = 0.5
#: After this many failures, the checkpoint that the run last went back to is in doubt itself.
_TRIES_BEFORE_GOING_FURTHER = 2
#: After this many healthy epochs beyond the trouble, the count of tries starts afresh.
_EPOCHS_TO_FORGIVE = 10
_ADVICE = "with a lower learning rate or engine.precision=fp32."


class Recovery:
    """The runner's part that goes back to a healthy checkpoint.

    Only the run's start and the ends of epochs count as healthy, never a checkpoint that the clock
    or a signal asked for. So where a run goes back to does not depend on how it was interrupted.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._config = DivergenceConfig()
        #: What each rollback was, as in run.json.
        self.rollbacks: list[dict[str, Any]] = []
        #: The steps of the healthy checkpoints, oldest first.
        self._healthy: list[int] = []
        self._tries = self._calm_epochs = 0

    def reset(self) -> None:
        """Check the settings, and forget all earlier rollbacks."""
        runner = self._runner
        self._config = validate(DivergenceConfig, runner.settings.divergence, "divergence")
        runner._watchdog.reset(self._config, self._may_go_back)
        self.load_state_dict({})

    @property
    def _may_go_back(self) -> bool:
        return self._config.rollback and self._runner._logdir is not None

    @property
    def may_replace_last(self) -> bool:
        """Whether last.pt may be written. NaN must not replace the only good weights."""
        return bool(self._healthy) or int(self._runner.updater.skipped_in_a_row) < 2

    # The healthy checkpoints.

    def begin(self, resumed_from: Path | None) -> None:
        """Make sure that there is a checkpoint to go back to, before the first step."""
        runner, folder = self._runner, self._runner.folder
        if not resumed_from:  # the history in `load_from` is another run's, perhaps on other data
            self.reset()
        if (factor := runner.updater.lr_factor) != 1:
            say(f"The learning rates stay at {factor:g} times their values, after a divergence.")
        if not self._may_go_back or runner.is_finished:
            return
        present: list[int] = []
        if folder and resumed_from:
            self.keep_files(resumed_from)  # a kill may have come before the link
            present = [step for step in self._healthy if folder.healthy_at(step).exists()]
        self._healthy = runner.engine.from_main(present)
        if not self._healthy and runner._watchdog.is_calm and state.has_all_weights(runner):
            self._healthy = [runner.step]
            runner._saver.save_aside(folder.healthy_at(runner.step) if folder else None)

    def end_epoch(self) -> None:
        """Count the checkpoint that comes next as healthy, unless the loss is in doubt."""
        runner = self._runner
        if not self._may_go_back or not runner._watchdog.is_calm or runner.step in self._healthy:
            return
        steps = [*self._healthy, runner.step]
        # If the weights stay as bad as they are, the run will need the last good ones at its end.
        last_good = runner._watchdog.probe.state.get("last_good", runner.step)
        proven = [step for step in steps if step <= last_good]
        self._healthy = sorted({*proven[-1:], *steps[-_CHECKPOINTS_KEPT:]})
        if self._tries and runner.step > self.rollbacks[-1]["step"]:
            self._calm_epochs += 1
            self._tries *= self._calm_epochs < _EPOCHS_TO_FORGIVE

    def keep_files(self, checkpoint: Path) -> None:
        """Link the present step's `checkpoint` if it is a healthy one, and delete older ones."""
        runner = self._runner
        if (folder := runner.folder) is None:
            return
        wanted = {folder.healthy_at(step) for step in self._healthy}
        own = folder.healthy_at(runner.step)
        if own in wanted and not own.exists() and not runner.epoch_is_open:
            duplicate(checkpoint, own)
        for file in set(folder.healthy.glob("*.pt")) - wanted:
            file.unlink()

    def end(self) -> None:
        """Delete the healthy checkpoints of a run or stage that has finished."""
        self._healthy = []
        if folder := self._runner.folder:
            self.keep_files(folder.last)
            with contextlib.suppress(OSError):  # there is none, or the user keeps files in it
                folder.healthy.rmdir()

    # Going back.

    def go_back(self, found: Diverged) -> None:
        """Restore a healthy checkpoint, but not its place in the data, and save that as last.pt.

        Raises:
            RunError: If there is no such checkpoint, or the tries are used up.
        """
        runner, engine = self._runner, self._runner.engine
        if (checkpoint := engine.from_main(self._read_healthy(found))) is None:
            cure = f"Start it under another name, {_ADVICE}"
            raise RunError(f"{found.reason}. {self._why_not_back()} {cure}") from None
        back_to, tries = checkpoint["step"], self._tries + 1
        event = {"step": found.step, "back_to": back_to, "reason": found.reason}
        event["lr_factor"] = runner.updater.lr_factor * (_LR_FACTOR if tries > 1 else 1)
        own = {"rollbacks": [*self.rollbacks, event], "tries": tries}
        own["healthy"] = [step for step in self._healthy if step <= back_to]
        self._restore(checkpoint)
        self.load_state_dict(own)
        runner.updater.lr_factor = event["lr_factor"]
        event["skipped_batches"] = runner._loop.pass_over(found)
        self._save_restored(checkpoint["loggers"])
        if tries > self._config.tries:
            if runner.folder and not back_to:  # so that nobody exports weights that never trained
                runner.folder.previous.unlink(missing_ok=True)
                runner.folder.last.unlink()
            raise RunError(self._giving_up(event)) from None
        if engine.is_main_process:
            warn(f"{found.reason}. {_described(event)}")

    def _read_healthy(self, found: Diverged) -> Checkpoint | None:
        """Read the latest checkpoint that is proven, or else the earliest that is left."""
        folder = self._runner.folder
        if folder is None or not self._may_go_back:
            return None
        proven = [step for step in reversed(self._healthy) if step <= found.healthy_until]
        if self._tries >= _TRIES_BEFORE_GOING_FURTHER:
            proven = [step for step in proven if step != self.rollbacks[-1]["back_to"]]
        for step in dict.fromkeys([*proven, *self._healthy]):
            try:
                return read_checkpoint(folder.healthy_at(step))
            except InputError as error:
                warn(str(error))
        return None

    def _restore(self, checkpoint: Checkpoint) -> None:
        runner, folder = self._runner, self._runner.folder
        for name, parameter in runner.named_parameters().items():  # as a resumed run finds them
            parameter.requires_grad_(name not in runner._weights.frozen_at_start)
        state.preview(runner, checkpoint)
        state.restore(runner, checkpoint, folder.healthy_at(runner.step) if folder else None)

    def _save_restored(self, loggers: Mapping[str, Any]) -> None:
        runner, folder = self._runner, self._runner.folder
        runner.extensions.call("on_rollback")
        runner._log.rewind(loggers)
        runner.save_checkpoint()
        runner._status.update(rollbacks=self.rollbacks)
        runner.started_from = runner.engine.from_main(folder and folder.last)
        runner.extensions.call("on_resume")

    def _why_not_back(self) -> str:
        if self._runner._logdir is None:
            return "The run has no logdir, and so no checkpoint to go back to."
        if not self._config.rollback:
            return "The run does not go back, since divergence.rollback is false."
        return "There is no healthy checkpoint to go back to."

    def _giving_up(self, event: Mapping[str, Any]) -> str:
        gone_back = f", after going back {plural(self._tries - 1, 'time')}" * (self._tries > 1)
        said = f"the run has diverged{gone_back}: {event['reason']}."
        if not event["back_to"]:
            return f"{said} It has no healthy checkpoint. Start it again {_ADVICE}"
        last = self._runner.started_from
        return (
            f"{said} {last} now holds the last healthy state, of step {event['back_to']}. The same "
            f"command tries once more from there, at {event['lr_factor']:g} times the learning "
            f"rate. Or go on under another name, with init_from={last} and other settings. If "
            "the loss is meant to rise so, raise divergence.factor."
        )

    def state_dict(self) -> dict[str, Any]:
        counts = {"tries": self._tries, "calm_epochs": self._calm_epochs}
        return {"rollbacks": self.rollbacks, "healthy": self._healthy, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rollbacks, self._healthy = state.get("rollbacks", []), state.get("healthy", [])
        self._tries, self._calm_epochs = state.get("tries", 0), state.get("calm_epochs", 0)


def _described(event: Mapping[str, Any]) -> str:
    batches = f"{event['skipped_batches']:,} batches"
    slower = f", at {event['lr_factor']:g} times the learning rate" * (event["lr_factor"] != 1)
    return f"Going back to step {event['back_to']}, and on without those {batches}{slower}"
