"""What the loop sees of divergence. It judges and plans, and the loop saves and restores."""

import enum
from pathlib import Path
from typing import Any

from compressai_runner.config.schema import DivergenceConfig, validate
from compressai_runner.support.console import say
from compressai_runner.training.components import Components
from compressai_runner.training.feeds import Feeds
from compressai_runner.training.guard.probe import Probe
from compressai_runner.training.guard.recovery import Recovery, Rollback
from compressai_runner.training.guard.watchdog import Divergence, Watchdog
from compressai_runner.training.run_weights import RunWeights
from compressai_runner.training.state import RunState


class Pause(enum.Enum):
    """A point at which the loop asks for a verdict."""

    AFTER_STEP = enum.auto()
    AFTER_LOADER = enum.auto()
    BEFORE_CODING = enum.auto()
    AFTER_EPOCH = enum.auto()


class Guard:
    """Joins the `Watchdog`, which finds a divergence, and `Recovery`, which plans the way back.

    All ranks call it alike, and find the same.
    """

    def __init__(
        self, state: RunState, components: Components, feeds: Feeds, weights: RunWeights
    ) -> None:
        self._state, self._components, self._feeds = state, components, feeds
        self._probe = Probe(state, components, weights)
        self.watchdog = Watchdog(state, components, feeds, self._probe)
        self.recovery = Recovery(state, components)

    def reset(self) -> None:
        """Check the settings, and forget all earlier losses and rollbacks."""
        config = validate(DivergenceConfig, self._state.settings.divergence, "divergence")
        self.recovery.reset(config)
        self.watchdog.reset(config, self.recovery.may_go_back)

    def begin(self, resumed_from: Path | None) -> bool:
        """Prepare for the first step. Return whether a first healthy checkpoint must be saved."""
        if not resumed_from:  # the history in `load_from` is another run's, perhaps on other data
            self.reset()
        if (factor := self._components.updater.lr_factor) != 1:
            say(f"The learning rates stay at {factor:g} times their values, after a divergence.")
        return self.recovery.begin(resumed_from, self.is_calm and self._components.has_all_weights)

    @property
    def is_calm(self) -> bool:
        """Whether no loader's latest losses are in doubt."""
        return not any(history.excess for history in self.watchdog.histories.values())

    @property
    def may_replace_last(self) -> bool:
        """Whether last.pt may be written. NaN must not replace the only good weights."""
        return bool(self.recovery.healthy) or int(self._components.updater.skipped_in_a_row) < 2

    def observe_start(self, batch: Any) -> None:
        """Before a step on this batch, score the weights if they are the run's first."""
        self._probe.begin(batch, self._feeds.place_before_step)

    def observe_batch(self) -> None:
        """Note the loss of a training batch, without waiting for the device."""
        self.watchdog.note_batch()

    def observe_step(self) -> None:
        """Note that those batches have made a step."""
        self.watchdog.note_step()

    def verdict(self, pause: Pause) -> Rollback | None:
        """Return the rollback that the run needs now, if any. It waits for the device.

        Raises:
            RunError: If the run has diverged, and has no checkpoint to go back to.
        """
        if found := self._divergence(pause):
            return self.recovery.plan(found)
        if pause is Pause.AFTER_EPOCH and self.is_calm:
            self.recovery.count_as_healthy(self._probe.last_good)
        return None

    def _divergence(self, pause: Pause) -> Divergence | None:
        watchdog, is_finished = self.watchdog, self._state.is_finished
        if pause is Pause.AFTER_LOADER and self._state.loader_key.startswith("valid"):
            watchdog.note_validation()
        if pause is Pause.AFTER_STEP:
            return watchdog.judge_losses(at_end=False)
        if pause is Pause.BEFORE_CODING:
            return watchdog.judge_weights() if is_finished else None
        found = watchdog.judge_losses(at_end=is_finished)
        return found or (watchdog.judge_weights() if pause is Pause.AFTER_EPOCH else None)

    def change_course(self, rollback: Rollback) -> None:
        """Once the checkpoint is restored, count the try, and keep the run off its earlier path."""
        found, record = rollback.found, rollback.record
        self.recovery.load_state_dict(rollback.recovery_state)
        self._components.updater.lr_factor = record["lr_factor"]
        record["skipped_batches"] = self._feeds.skip(found.step, found.places, found.suspects)
