"""The training loop: a run is epochs, an epoch gives each loader a turn, and a turn is steps.

An epoch is a generator, which yields wherever the run may be rolled back. `train` asks the guard
at each such pause, and drops the rest of the epoch if the run has diverged.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from compressai_runner.support.console import say
from compressai_runner.training.checkpoints.saver import Checkpoints
from compressai_runner.training.engine import Engine
from compressai_runner.training.guard.guard import Guard, Pause
from compressai_runner.training.guard.recovery import Rollback
from compressai_runner.training.hooks import Events
from compressai_runner.training.state import RunState
from compressai_runner.training.turns import Turns


class Loop:
    """Decides what runs next, and when to save and to restore. All ranks run it alike."""

    def __init__(
        self,
        state: RunState,
        engine: Engine,
        events: Events,
        turns: Turns,
        checkpoints: Checkpoints,
        guard: Guard,
    ) -> None:
        self._state, self._engine, self._events = state, engine, events
        self._turns, self._checkpoints, self._guard = turns, checkpoints, guard

    def train(self) -> None:
        """Run epochs until the run is finished."""
        while self._state.epoch_is_open or not self._state.is_finished:
            for pause in self._epoch():
                if rollback := self._guard.verdict(pause):
                    self._roll_back(rollback)
                    break

    def evaluate(self, epochs: int) -> None:
        """Run the loaders of a run that does not train. No checkpoint is written."""
        state = self._state
        state.turn, state.need_early_stop = None, True
        for _ in range(epochs):
            state.epoch_is_open = state.step > 0  # a checkpoint's scores belong to its own epoch
            self._events.fire("on_epoch_start")
            for name, loader in self._turns.due():
                self._turns.score(name, loader)
            self._events.fire("on_epoch_end")

    def _epoch(self) -> Iterator[Pause]:
        state = self._state
        first_step, resumed = state.step, state.epoch_is_open
        self._start("on_epoch_start", again=resumed)
        for name, loader in self._turns.due():
            if name.startswith("train"):
                yield from self._train_on(name, loader)
            elif name.startswith("valid"):
                self._turns.score(name, loader)
            elif self._guard.is_calm or state.is_finished:
                yield Pause.BEFORE_CODING
                if self._checkpoints.has_unsaved_steps:  # a crash in coding must lose none
                    self._save(at_end=state.is_finished)
                self._turns.score(name, loader)
            else:  # ruined weights may not code at all
                say(f"{name} is left out in this epoch, since the loss may be diverging.")
                continue
            yield Pause.AFTER_LOADER
        self._events.fire("on_epoch_end")
        state.epoch_is_open = False
        is_stuck = bool(state.settings.steps) and state.step == first_step and not resumed
        state.need_early_stop = self._engine.any_rank(state.need_early_stop or is_stuck)
        yield Pause.AFTER_EPOCH
        self._save(at_end=state.is_finished)

    def _train_on(self, name: str, loader: Any) -> Iterator[Pause]:
        state, turns = self._state, self._turns
        state.loader_key, state.loader = name, loader
        self._start("on_loader_start", again=state.turn is not None)
        for batches in turns.draw_steps():
            self._guard.observe_start(batches[0])
            with torch.enable_grad():
                turns.take_step(batches, after_batch=self._guard.observe_batch)
                self._guard.observe_step()
                was_logged = turns.end_step()
            if was_logged:  # the host has just waited for the device, so a verdict is free
                yield Pause.AFTER_STEP
            if turns.must_end_first:
                continue
            turns.obey_signals()
            if self._checkpoints.is_due():
                yield Pause.AFTER_STEP
                self._save()
        yield Pause.AFTER_STEP
        turns.end_training()

    def _save(self, at_end: bool = False) -> None:
        self._turns.obey_signals()
        if at_end or self._guard.may_replace_last:
            self._checkpoints.save()
        self._checkpoints.restart_clock()

    def _roll_back(self, rollback: Rollback) -> None:
        """Restore a healthy checkpoint, but not its place in the data, and save that as last.pt."""
        self._checkpoints.go_back_to(rollback.checkpoint)
        self._guard.change_course(rollback)
        self._events.extensions.call("on_rollback")
        self._checkpoints.save_restored(rollback.checkpoint)
        self._events.extensions.call("on_resume")
        self._guard.recovery.conclude(rollback)

    def _start(self, event: str, again: bool) -> None:
        """Fire a start event. With `again`, for a resume in mid-epoch, undo its effects on state.

        Callbacks need it to set up their meters and bars. The checkpoint holds its other effects.
        """
        with self._checkpoints.snapshots.unchanged() if again else contextlib.nullcontext():
            self._events.fire(event)
