"""A progress bar that only shows what was logged anyway, so it never waits for the device."""

import sys
import time
from typing import Any

from tqdm import tqdm

from compressai_runner.callbacks.base import Callback, Runner
from compressai_runner.config.schema import Positive
from compressai_runner.loggers.console import format_metrics
from compressai_runner.support.console import say
from compressai_runner.support.notebook import CellBar, in_jupyter

_SHOWN = ("bpp_noisy", "psnr", "loss")
_LINE = "step {n_fmt}/{total_fmt} [{rate_noinv_fmt}, {remaining} left{postfix}]"


class Progress(Callback):
    """Shows a progress bar in a terminal or a notebook, and elsewhere a line at intervals.

    Args:
        seconds: The time between those lines.
    """

    def __init__(self, seconds: Positive = 30.0) -> None:
        super().__init__()
        self.seconds = seconds
        self._bar: Any = None
        self._scoring: Any = None
        self._shown: tuple[float, int] | None = None

    def on_loader_start(self, runner: Runner) -> None:
        self._shown = None
        if runner.is_train_loader:
            self._start = time.monotonic(), runner.step
        if not (runner.engine.is_main_process and (in_jupyter() or sys.stderr.isatty())):
            return
        bar = CellBar if in_jupyter() else tqdm
        if not runner.is_train_loader:
            total = -(-runner.loader_batch_len // runner.engine.num_processes) or None
            self._scoring = bar(desc=runner.loader_key, total=total, leave=False, delay=1)
        elif self._bar is None:
            self._bar = bar(
                total=_last_step(runner), initial=runner.step, leave=in_jupyter(), smoothing=0.05,
                unit=" steps", mininterval=0.5, dynamic_ncols=not in_jupyter(),
                bar_format="{percentage:3.0f}%|{bar}| " + _LINE,
            )  # fmt: skip

    def after_step(self, runner: Runner) -> None:
        metrics = {n: runner.step_metrics[n] for n in _SHOWN if n in runner.step_metrics}
        if self._bar is not None:
            self._bar.set_postfix_str(format_metrics(metrics), refresh=False)
            self._bar.update(runner.step - self._bar.n)  # a rollback takes steps away
            return
        now = time.monotonic()
        since, step = self._shown or self._start
        if now - since >= self.seconds or runner.step == _last_step(runner):
            self._shown = now, runner.step
            line = tqdm.format_meter(
                runner.step, _last_step(runner), now - since, unit=" steps", bar_format=_LINE,
                rate=(runner.step - step) / max(now - since, 1e-9), postfix=format_metrics(metrics),
            )  # fmt: skip
            say(line.replace("[ ", "["))

    def on_batch_end(self, runner: Runner) -> None:
        if self._scoring is not None:
            self._scoring.update()

    def on_loader_end(self, runner: Runner) -> None:
        if self._scoring is not None:
            self._scoring.close()
            self._scoring = None

    def on_experiment_end(self, runner: Runner) -> None:
        self.on_loader_end(runner)
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    on_exception = on_experiment_end


def _last_step(runner: Runner) -> int | None:
    return runner.settings.steps or runner.total_steps
