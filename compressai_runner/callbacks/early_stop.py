"""Ends a run whose metric has stopped improving."""

import math
from typing import Any, Literal

from compressai_runner.callbacks.base import Callback, Runner, known_metrics
from compressai_runner.config.schema import Count, NonNegative
from compressai_runner.models.weights.state_dicts import snapshot
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.training.monitor import Monitor, default_metric


class EarlyStop(Callback):
    """Stops the run when a metric has not improved for `patience` readings in a row.

    Args:
        monitor: The metric, as `loader.metric`, which is read each time that its loader has run. By
            default, the loss of the first validation loader, or else of the first loader.
        mode: `min` if a lower value is better, or `max`. By default, the metric's name decides.
        patience: How many readings in a row without an improvement stop the run.
        min_delta: A reading counts as an improvement only if it gains more than this.
        restore_best: Whether to load the weights of the best reading when it stops the run.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: Count = 10,
        min_delta: NonNegative = 0.0,
        restore_best: bool = True,
    ) -> None:
        super().__init__()
        self._given = monitor, mode
        self.patience = patience
        self.min_delta = min_delta
        self.restore_best = restore_best
        self.on_reset()

    def on_reset(self) -> None:
        self._state: dict[str, Any] = {"to_beat": math.inf, "waited": 0, "best": math.inf}

    def check_settings(self, runner: Runner) -> None:
        text, mode = self._given
        key = "callbacks.early_stop.monitor"
        self.monitor = Monitor(text or default_metric(runner.loaders), mode, key)
        if self.monitor.loader == "_epoch_":
            raise InputError("it must be a loader's metric, such as valid.loss.", key)
        self.monitor.check(known_metrics(runner))

    def after_loader(self, runner: Runner) -> None:
        """Read the metric, and stop if it has stalled.

        This does not wait for the epoch's end, because inference comes next and should see the
        final weights.
        """
        if runner.loader_key != self.monitor.loader:
            return
        value = self.monitor.read({runner.loader_key: runner.loader_metrics})
        badness, state = self.monitor.badness(math.nan if value is None else value), self._state
        if badness < state["best"]:
            state |= {"best": badness, "step": runner.step}
            if self.restore_best:
                state["weights"] = {name: snapshot(m) for name, m in runner.models.items()}
        if badness < state["to_beat"] - self.min_delta:
            state |= {"to_beat": badness, "waited": 0}
        else:
            state["waited"] += 1
        if state["waited"] >= self.patience:
            self._stop(runner)

    def _stop(self, runner: Runner) -> None:
        runner.stop()
        say(f"Stopping early: {self.monitor.text} has not improved in {self.patience} readings.")
        if "weights" in self._state and self._state["step"] != runner.step:
            runner.set_weights(self._state["weights"])
            runner.epoch_metrics["_epoch_"]["restored_step"] = self._state["step"]
            say(f"The weights of step {self._state['step']} are restored.")

    def on_new_data(self, loader_key: str) -> None:
        if loader_key == self.monitor.loader:
            self.on_reset()

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"metric": self.monitor.text}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("metric", self.monitor.text) == self.monitor.text:
            self._state = state
