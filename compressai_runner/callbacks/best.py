"""Keeps the best checkpoints, and those that meet a condition."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from compressai_runner.callbacks.base import Callback, Runner, known_metrics
from compressai_runner.config.schema import Count
from compressai_runner.support.files import duplicate
from compressai_runner.training.monitor import Condition, Monitor, default_metric


class KeepBest(Callback):
    """Keeps the best epoch's checkpoint as `<name>.pt`, where `name` is this callback's.

    The files that it keeps are hard links where the file system allows, so they cost no second
    write.

    Args:
        monitor: The metric that ranks the epochs, as `loader.metric`. By default, the loss of the
            first validation loader, or else of the first loader.
        mode: `min` if a lower value is better, or `max`. By default, the metric's name decides.
        top_k: How many of the best epochs to keep. If over 1, each is also `<name>-<step>.pt`.
        keep_if: A condition such as `valid.psnr >= 30`. Each epoch that meets it is kept as
            `kept-<step>.pt`. It compares with `<`, `<=`, `>`, `>=`, `==` or `!=`.
        keep_every: Keeps the checkpoint of every so many epochs, also as `kept-<step>.pt`.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
        top_k: Count = 1,
        keep_if: str | None = None,
        keep_every: Count | None = None,
    ) -> None:
        super().__init__()
        self._given = monitor, mode, keep_if
        self.top_k = top_k
        self.keep_every = keep_every
        self.name = "best"
        self.on_reset()

    def on_reset(self) -> None:
        #: (value, step) of the best epochs, best first.
        self.ranking: list[tuple[float, int]] = []
        #: The steps in the ranking that the files were last made to match.
        self._on_disk: list[int] = []
        self._kept_step: int | None = None
        self._metrics: dict[str, Any] | None = None
        self._best_on_earlier_data: int | None = None

    def check_settings(self, runner: Runner) -> None:
        monitor, mode, keep_if = self._given
        name = next(name for name, callback in runner.callbacks.items() if callback is self)
        self.name = name if isinstance(name, str) else "best"
        key = f"callbacks.{name}"
        self.monitor = Monitor(monitor or default_metric(runner.loaders), mode, f"{key}.monitor")
        self.condition = Condition(keep_if, f"{key}.keep_if") if keep_if else None
        for metric in filter(None, [self.monitor if monitor else None, self.condition]):
            metric.check(known_metrics(runner))

    def on_epoch_start(self, runner: Runner) -> None:
        self._metrics = None

    def on_epoch_end(self, runner: Runner) -> None:
        # Early stopping may have put back other weights than those that were scored.
        replaced = "restored_step" in runner.epoch_metrics["_epoch_"]
        self._metrics = None if replaced else runner.epoch_metrics
        if self._given[0]:
            self.monitor.read(runner.epoch_metrics)  # a wrong name fails, saved or not

    def on_checkpoint(self, runner: Runner) -> None:
        """Rank the epoch that has just ended. Doing it here means that only saved epochs rank."""
        metrics, self._metrics = self._metrics, None
        if metrics is None:
            return
        is_due = self.keep_every and runner.epoch_step % self.keep_every == 0
        if is_due or (self.condition and self.condition.holds(metrics)):
            self._kept_step = runner.step
        value = metrics.get(self.monitor.loader, {}).get(self.monitor.name, math.nan)
        if not math.isnan(value):
            ranking = [*self.ranking, (float(value), runner.step)]
            self.ranking = sorted(ranking, key=lambda r: self.monitor.badness(r[0]))[: self.top_k]

    def after_checkpoint(self, runner: Runner, path: Path) -> None:
        self._on_disk = steps = [step for _, step in self.ranking]
        if steps[:1] == [runner.step]:
            duplicate(path, path.with_name(f"{self.name}.pt"))
        if self._kept_step == runner.step:
            duplicate(path, path.with_name(f"kept-{runner.step}.pt"))
        if self.top_k > 1:
            if runner.step in steps:
                duplicate(path, path.with_name(f"{self.name}-{runner.step}.pt"))
            _delete_numbered(path.parent, self.name, lambda step: step not in steps)
        if self.ranking and runner.folder and self.name == "best":
            value, best_step = self.ranking[0]
            runner.folder.note(
                best={"metric": self.monitor.text, "value": value, "step": best_step}
            )

    def on_resume(self, runner: Runner) -> None:
        source = runner.started_from
        if runner.folder is None or source is None:
            return
        best, step = runner.folder.checkpoints / f"{self.name}.pt", self._best_on_earlier_data
        if step is not None and best.exists():  # it may well stay the best, so it is kept
            duplicate(best, best.with_name(f"{self.name}-earlier-{step}.pt"))
        if source.parent.resolve() != runner.folder.checkpoints.resolve():
            self.ranking, self._kept_step = [], None  # the other run's files are not here
        elif not runner.epoch_is_open:
            self.after_checkpoint(runner, source)  # a kill may have come before the links
        self._on_disk = [step for _, step in self.ranking]

    def on_rollback(self, runner: Runner) -> None:
        """Rank the restored epoch in place of those whose files the abandoned ones replaced."""
        restored, self._metrics, self._best_on_earlier_data = self.ranking, None, None
        self.ranking = [entry for entry in restored if entry[1] in self._on_disk]
        if self.ranking != restored and runner.step not in [step for _, step in self.ranking]:
            self._metrics = runner.epoch_metrics
        if runner.folder:
            _delete_numbered(runner.folder.checkpoints, "kept", lambda step: step > runner.step)
        if self._on_disk and not restored and runner.folder:
            (runner.folder.checkpoints / f"{self.name}.pt").unlink(missing_ok=True)
            if self.name == "best":
                runner.folder.note(best=None)

    def on_new_data(self, loader_key: str) -> None:
        if loader_key == self.monitor.loader and self.ranking:
            self._best_on_earlier_data, self.ranking = self.ranking[0][1], []

    def state_dict(self) -> dict[str, Any]:
        judged = {"metric": self.monitor.text, "mode": self.monitor.mode}
        return judged | {"ranking": self.ranking, "kept_step": self._kept_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Keep ranking by the validation metric, even if this phase has no validation loader.
        if not self._given[0] and state["metric"].startswith("valid"):
            self.monitor = Monitor(state["metric"], state["mode"])
        if state["metric"] == self.monitor.text:
            self.ranking, self._kept_step = state["ranking"], state["kept_step"]


def _delete_numbered(folder: Path, name: str, is_unwanted: Callable[[int], bool]) -> None:
    """Delete each `<name>-<step>.pt` whose step is unwanted."""
    for file in folder.glob(f"{name}-*.pt"):
        step = file.stem.removeprefix(f"{name}-")
        if step.isdigit() and is_unwanted(int(step)):
            file.unlink()
