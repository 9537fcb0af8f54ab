"""Steps a learning-rate scheduler."""

import math

from catalyst import dl
from torch.optim import lr_scheduler

from compressai_runner.callbacks.base import Callback
from compressai_runner.optim.schedules import WarmupDecay
from compressai_runner.support.errors import InputError, describe
from compressai_runner.training.monitor import Monitor, default_metric, known_metrics
from compressai_runner.training.runner_type import Runner

_MADE_FOR_STEPS = (WarmupDecay, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class Schedule(Callback):
    """Steps the scheduler `name` after each step or each epoch, as `interval` says.

    A plateau scheduler is stepped after each epoch, with the value of the metric `monitor`.
    """

    order = dl.CallbackOrder.Scheduler

    def __init__(self, name: str, interval: str | None = None, monitor: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.interval = interval
        self._metric = monitor
        self.monitor: Monitor | None = None

    def check_settings(self, runner: Runner) -> None:
        key, scheduler = f"schedulers.{self.name}", runner.schedulers[self.name]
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

    def after_step(self, runner: Runner) -> None:
        if self.interval == "step":
            # Stop torch from warning about the order of calls if the first step was skipped.
            runner.schedulers[self.name].optimizer._opt_called = True
            self._step(runner)

    def on_epoch_end(self, runner: Runner) -> None:
        if self.monitor is not None:
            value = self.monitor.read(runner.epoch_metrics)
            if value is not None and not math.isnan(value):
                self._step(runner, value)
        elif self.interval == "epoch":
            self._step(runner)

    def _step(self, runner: Runner, *metric: float) -> None:
        try:
            runner.schedulers[self.name].step(*metric)
        except (ArithmeticError, ValueError) as error:  # torch checks few of their arguments
            message = f"it failed at step {runner.step}: {describe(error)}. Check its arguments."
            raise InputError(message, f"schedulers.{self.name}") from error
