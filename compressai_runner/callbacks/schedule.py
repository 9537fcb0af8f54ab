"""Steps a learning-rate scheduler."""

import math
from typing import Any

from catalyst import dl
from torch.optim import lr_scheduler

from compressai_runner.callbacks.base import Callback, Runner, known_metrics
from compressai_runner.optim.schedules import WarmupDecay
from compressai_runner.support.errors import InputError, describe
from compressai_runner.training.monitor import Monitor, default_metric

_MADE_FOR_STEPS = (WarmupDecay, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class Schedule(Callback):
    """Steps the scheduler `name` after each step or each epoch, as `interval` says.

    A plateau scheduler is stepped after each epoch, with the value of the metric `monitor`. If the
    user's code has stepped the scheduler in that step or epoch, it is not stepped again.
    """

    order = dl.CallbackOrder.Scheduler

    def __init__(self, name: str, interval: str | None = None, monitor: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.interval = interval
        self._metric = monitor
        self.monitor: Monitor | None = None
        #: The scheduler's own count when its turn began, and whether it had moved before a resume.
        self._count: int | None = None
        self._had_moved = False

    def check_settings(self, runner: Runner) -> None:
        key, scheduler = f"schedulers.{self.name}", runner.schedulers[self.name]
        self._scheduler = scheduler
        interval, monitor = f"{key}.interval", f"{key}.monitor"
        if self.interval not in (None, "step", "epoch"):
            raise InputError(f"expected step or epoch, got {self.interval!r}.", interval)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            if self.interval == "step":
                raise InputError("a plateau is judged after each epoch. Remove it.", interval)
            metric = self._metric or default_metric(runner.loaders)
            self.monitor = Monitor(metric, scheduler.mode, monitor)
            self.monitor.check(known_metrics(runner))
        elif self._metric:
            raise InputError("only a plateau scheduler reads a metric. Remove it.", monitor)
        usual = "step" if isinstance(scheduler, _MADE_FOR_STEPS) else "epoch"
        self.interval = self.interval or usual

    def before_run(self, runner: Runner) -> None:
        self._scheduler = runner.schedulers[self.name]
        self._count = _count_of(self._scheduler)

    on_resume = before_run

    def after_step(self, runner: Runner) -> None:
        if self.interval == "step":
            # Stop torch from warning about the order of calls if the first step was skipped.
            runner.schedulers[self.name].optimizer._opt_called = True  # noqa: SLF001
            self._end_turn(runner)

    def on_epoch_end(self, runner: Runner) -> None:
        self.end_epoch(runner)

    def end_epoch(self, runner: Runner) -> None:
        if self.interval == "epoch":
            self._end_turn(runner)

    @property
    def _has_moved(self) -> bool:
        return self._had_moved or _count_of(self._scheduler) != self._count

    def _end_turn(self, runner: Runner) -> None:
        if not self._has_moved and self.monitor:
            value = self.monitor.read(runner.epoch_metrics)
            if value is not None and not math.isnan(value):
                self._step(runner, value)
        elif not self._has_moved:
            self._step(runner)
        self._had_moved = False
        self.before_run(runner)  # a callback may have replaced the scheduler

    def _step(self, runner: Runner, *metric: float) -> None:
        try:
            runner.schedulers[self.name].step(*metric)
        except (ArithmeticError, ValueError) as error:  # torch checks few of their arguments
            message = f"it failed at step {runner.step}: {describe(error)}. Check its arguments."
            raise InputError(message, f"schedulers.{self.name}") from error

    def on_new_data(self, loader_key: str) -> None:
        if self.monitor and self.monitor.loader == loader_key:
            self._scheduler.best, self._scheduler.num_bad_epochs = self._scheduler.mode_worse, 0

    def state_dict(self) -> dict[str, bool]:
        return {"has_moved": self._has_moved}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._had_moved, self._count = state["has_moved"], _count_of(self._scheduler)


class LateSchedule(Schedule):
    """A `Schedule` that comes after all of a plain Catalyst runner's code, which may step too."""

    order = dl.CallbackOrder.External + 1

    def on_epoch_end(self, runner: Runner) -> None:
        """Leave it to the runner, which calls `end_epoch` after its own `on_epoch_end`."""


def _count_of(scheduler: Any) -> int | None:
    """Return how often one of torch's schedulers has been stepped."""
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return _count_of(scheduler._schedulers[0])  # noqa: SLF001
    return getattr(scheduler, "last_epoch", None)
