"""Keeps links to a run's healthy checkpoints, and chooses the one to roll back to."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compressai_runner.config.schema import DivergenceConfig
from compressai_runner.store.checkpoint import Checkpoint, read_checkpoint
from compressai_runner.support.console import plural, warn
from compressai_runner.support.errors import Diverged, InputError
from compressai_runner.support.files import duplicate
from compressai_runner.training.components import Components
from compressai_runner.training.guard.watchdog import Divergence
from compressai_runner.training.state import RunState

_CHECKPOINTS_KEPT = 2
_LR_FACTOR = 0.5
#: After this many failures, the checkpoint that the run last went back to is in doubt itself.
_TRIES_BEFORE_GOING_FURTHER = 2
#: After this many healthy epochs beyond the trouble, the count of tries starts afresh.
_EPOCHS_TO_FORGIVE = 10
_ADVICE = "with a lower learning rate or engine.precision=fp32."


@dataclass(frozen=True)
class Rollback:
    """A divergence, and the checkpoint to go back to."""

    found: Divergence
    checkpoint: Checkpoint
    #: Its entry among the `rollbacks` of run.json.
    record: dict[str, Any]
    #: What `Recovery` must remember, in place of what the checkpoint says of it.
    recovery_state: dict[str, Any]


class Recovery:
    """Knows which checkpoints are healthy, and how often the run has gone back.

    Only the run's start and the ends of epochs count as healthy, never a checkpoint that the clock
    or a signal asked for. So where a run goes back to does not depend on how it was interrupted.
    """

    def __init__(self, state: RunState, components: Components) -> None:
        self._state, self._components = state, components
        self.reset(DivergenceConfig())

    def reset(self, config: DivergenceConfig) -> None:
        """Forget all earlier rollbacks."""
        self._config = config
        #: The record of each rollback.
        self.rollbacks: list[dict[str, Any]] = []
        #: The steps of the healthy checkpoints, oldest first.
        self.healthy: list[int] = []
        self._tries = self._calm_epochs = 0

    @property
    def may_go_back(self) -> bool:
        return self._config.rollback and self._state.logdir is not None

    # The healthy checkpoints.

    def begin(self, resumed_from: Path | None, is_healthy: bool) -> bool:
        """Find the healthy checkpoints. Return whether the present state is to be the first."""
        state, folder = self._state, self._state.folder
        if not self.may_go_back or state.is_finished:
            return False
        present: list[int] = []
        if folder and resumed_from:
            self.keep_files(resumed_from)  # a kill may have come before the link
            present = [step for step in self.healthy if folder.healthy_at(step).exists()]
        self.healthy = self._components.engine.from_main(present)
        if self.healthy or not is_healthy:
            return False
        self.healthy = [state.step]
        return True

    def count_as_healthy(self, last_good: int) -> None:
        """Count the checkpoint that comes next. The weights were last good at `last_good`."""
        step = self._state.step
        if not self.may_go_back or step in self.healthy:
            return
        steps = [*self.healthy, step]
        # If the weights stay as bad as they are, the run will need the last good ones at its end.
        proven = [each for each in steps if each <= last_good]
        self.healthy = sorted({*proven[-1:], *steps[-_CHECKPOINTS_KEPT:]})
        if self._tries and step > self.rollbacks[-1]["step"]:
            self._calm_epochs += 1
            if self._calm_epochs >= _EPOCHS_TO_FORGIVE:
                self._tries = 0

    def keep_files(self, checkpoint: Path) -> None:
        """Link the present step's `checkpoint` if it is a healthy one, and delete older ones."""
        if (folder := self._state.folder) is None:
            return
        wanted = {folder.healthy_at(step) for step in self.healthy}
        own = folder.healthy_at(self._state.step)
        if own in wanted and not own.exists() and not self._state.epoch_is_open:
            duplicate(checkpoint, own)
        for file in set(folder.healthy.glob("*.pt")) - wanted:
            file.unlink()

    def end(self) -> None:
        """Delete the healthy checkpoints of a run or stage that has finished."""
        self.healthy = []
        if folder := self._state.folder:
            self.keep_files(folder.last)
            with contextlib.suppress(OSError):  # there is none, or the user keeps files in it
                folder.healthy.rmdir()

    # Going back.

    def plan(self, found: Divergence) -> Rollback:
        """Choose the checkpoint and the learning rate. With no checkpoint, raise `Diverged`."""
        if (checkpoint := self._components.engine.from_main(self._read_healthy(found))) is None:
            cure = f"Start it under another name, {_ADVICE}"
            raise Diverged(f"{found.reason}. {self._why_not_back()} {cure}")
        back_to, tries = checkpoint["step"], self._tries + 1
        record = {"step": found.step, "back_to": back_to, "reason": found.reason}
        record["lr_factor"] = self._components.updater.lr_factor * (_LR_FACTOR if tries > 1 else 1)
        own = {"rollbacks": [*self.rollbacks, record], "tries": tries}
        own["healthy"] = [step for step in self.healthy if step <= back_to]
        return Rollback(found, checkpoint, record, own)

    def conclude(self, rollback: Rollback) -> None:
        """Tell of a rollback that is done, or raise `Diverged` if the tries are used up."""
        record, folder = rollback.record, self._state.folder
        if self._tries > self._config.tries:
            if (
                folder and not record["back_to"]
            ):  # so that nobody exports weights that never trained
                folder.previous.unlink(missing_ok=True)
                folder.last.unlink()
            raise Diverged(self._giving_up(record))
        if self._components.engine.is_main_process:
            warn(f"{record['reason']}. {_described(record)}")

    def _read_healthy(self, found: Divergence) -> Checkpoint | None:
        """Read the latest checkpoint that is proven, or else the earliest that is left."""
        folder = self._state.folder
        if folder is None or not self.may_go_back:
            return None
        proven = [step for step in reversed(self.healthy) if step <= found.healthy_until]
        if self._tries >= _TRIES_BEFORE_GOING_FURTHER:
            proven = [step for step in proven if step != self.rollbacks[-1]["back_to"]]
        for step in dict.fromkeys([*proven, *self.healthy]):
            try:
                return read_checkpoint(folder.healthy_at(step))
            except InputError as error:
                warn(str(error))
        return None

    def _why_not_back(self) -> str:
        if self._state.logdir is None:
            return "The run has no logdir, and so no checkpoint to go back to."
        if not self._config.rollback:
            return "The run does not go back, since divergence.rollback is false."
        return "There is no healthy checkpoint to go back to."

    def _giving_up(self, record: Mapping[str, Any]) -> str:
        said = "the run has diverged"
        if self._tries > 1:
            said += f", after going back {plural(self._tries - 1, 'time')}"
        said += f": {record['reason']}."
        if not record["back_to"]:
            return f"{said} It has no healthy checkpoint. Start it again {_ADVICE}"
        last = self._state.started_from
        return (
            f"{said} {last} now holds the last healthy state, of step {record['back_to']}. The "
            f"same command tries once more from there, at {record['lr_factor']:g} times the "
            f"learning rate. Or go on under another name, with init_from={last} and other "
            "settings. If the loss is meant to rise so, raise divergence.factor."
        )

    def state_dict(self) -> dict[str, Any]:
        counts = {"tries": self._tries, "calm_epochs": self._calm_epochs}
        return {"rollbacks": self.rollbacks, "healthy": self.healthy, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rollbacks, self.healthy = state.get("rollbacks", []), state.get("healthy", [])
        self._tries, self._calm_epochs = state.get("tries", 0), state.get("calm_epochs", 0)


def _described(record: Mapping[str, Any]) -> str:
    skipped = f"{record['skipped_batches']:,} batches"
    said = f"Rolling back to step {record['back_to']} and skipping {skipped}"
    if record["lr_factor"] != 1:
        said += f", at {record['lr_factor']:g} times the learning rate"
    return said
