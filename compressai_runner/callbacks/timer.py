"""Measures how long a run spends on data, training steps and evaluation."""

import time
from typing import Any

from catalyst import dl

from compressai_runner.callbacks.base import Callback, Runner


class Timer(Callback):
    """Logs `time_data`, `time_step`, `time_eval` and `time_run`, in seconds, under `_epoch_`.

    These are the host's times. The timer never waits for a GPU, so a GPU's work is counted in
    whichever part next waits for it.
    """

    order = dl.CallbackOrder.Internal

    def __init__(self) -> None:
        super().__init__()
        self.on_reset()

    def on_reset(self) -> None:
        self._mark = time.perf_counter()
        self._run = 0.0
        self._epoch = {"time_data": 0.0, "time_step": 0.0, "time_eval": 0.0}

    def _book(self, account: str | None = None) -> None:
        now = time.perf_counter()
        self._run += now - self._mark
        if account:
            self._epoch[account] += now - self._mark
        self._mark = now

    def on_loader_start(self, runner: Runner) -> None:
        self._book()

    def after_checkpoint(self) -> None:
        self._book()

    def before_step(self) -> None:
        self._book("time_data")

    def after_step(self) -> None:
        self._book("time_step")

    def on_loader_end(self, runner: Runner) -> None:
        self._book(None if runner.is_train_loader else "time_eval")

    def on_epoch_end(self, runner: Runner) -> None:
        self._book()
        runner.epoch_metrics["_epoch_"] |= self._epoch | {"time_run": self._run}
        self._epoch = dict.fromkeys(self._epoch, 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._run, "epoch": self._epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run, self._epoch = state["run"], state["epoch"]
