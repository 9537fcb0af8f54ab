"""Makes Catalyst's Comet logger keep one experiment for a run, and count in optimiser steps."""

import inspect
from types import SimpleNamespace
from typing import Any

import comet_ml
from catalyst.loggers.comet import CometLogger

from compressai_runner.loggers.base import place_of
from compressai_runner.loggers.tracker import Link


class CometRun(CometLogger):
    """A `CometLogger` that waits for its run, whose folder knows the experiment to go on with."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        # Offline, closing writes the archive, and all is lost if that is cut short.
        self._is_offline = self.has_own_time_limit = arguments.get("comet_mode") == "offline"

    def join_run(self, runner: Any, state: dict[str, Any]) -> None:
        self._link = Link("comet", runner.folder, state)
        key = self._arguments.get("experiment_id") or self._link.key
        super().__init__(**self._arguments | {"experiment_id": key})
        if key or not self._is_offline:  # an offline one exists only once it has ended
            self._link.remember(self.experiment.get_key())

    def _get_experiment(self, mode: str, experiment_id: str | None = None) -> Any:
        if experiment_id and self._is_offline:  # this class takes fewer arguments than the first
            taken = inspect.signature(comet_ml.ExistingOfflineExperiment).parameters
            self.experiment_kwargs: dict[str, Any] = {
                name: value for name, value in self.experiment_kwargs.items() if name in taken
            }
        return super()._get_experiment(mode, experiment_id)

    def state_dict(self) -> dict[str, Any]:
        return self._link.state_dict()

    def log_metrics(self, metrics: dict[str, Any], scope: str, runner: Any) -> None:
        # Validation batches all belong to one step, so only their mean is kept.
        if scope != "batch" or runner.is_train_loader or runner.loader_key is None:
            super().log_metrics(metrics, scope, _by_step(runner))

    def log_image(self, tag: str, image: Any, runner: Any, scope: str | None = None) -> None:
        super().log_image(tag, image, _by_step(runner), scope)

    def log_artifact(self, tag: str, runner: Any, *args: Any, **kwargs: Any) -> None:
        super().log_artifact(tag, _by_step(runner), *args, **kwargs)

    def log_status(self, status: dict[str, Any], runner: Any) -> None:
        self.experiment.log_others(status)

    def close_log(self) -> None:
        super().close_log()
        self._link.remember(self.experiment.get_key())


def _by_step(runner: Any) -> Any:
    """Stand in for the runner. Catalyst logs at `batch_step`, which counts held-out batches too."""
    place = place_of(runner)
    return SimpleNamespace(batch_step=place.step, epoch_step=place.epoch, loader_key=place.loader)
