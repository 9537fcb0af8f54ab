"""Makes Catalyst's Comet logger keep one experiment for a run, and count in optimiser steps."""

import inspect
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import comet_ml
from catalyst.loggers.comet import CometLogger

from compressai_runner.loggers.aim_repo import record_at
from compressai_runner.loggers.base import place_of
from compressai_runner.store.run_folder import RunFolder


class CometRun(CometLogger):
    """A `CometLogger` that waits for its run, whose folder knows the experiment to go on with."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._folder: RunFolder | None = None
        self._key: str | None = None
        # Offline, closing writes the archive, and all is lost if that is cut short.
        self._is_offline = self.has_own_time_limit = arguments.get("comet_mode") == "offline"

    def join_run(self, runner: Any, state: dict[str, Any]) -> None:
        self._folder = runner.folder
        self._key = self._arguments.get("experiment_id") or self._earlier_key(state)
        super().__init__(**self._arguments | {"experiment_id": self._key})
        if self._key or not self._is_offline:  # an offline one exists only once it has ended
            self._remember()

    def _earlier_key(self, state: dict[str, Any]) -> str | None:
        """Return the key of the folder's experiment, unless it is a copy of another's folder."""
        if self._folder is None:
            return None
        known = self._folder.record.get("comet") or state
        former, key = Path(known.get("folder", "")), known.get("key")
        is_taken = key and record_at(former).get("comet", {}).get("key") == key
        return None if is_taken and not former.samefile(self._folder.path) else key

    def _get_experiment(self, mode: str, experiment_id: str | None = None) -> Any:
        if experiment_id and self._is_offline:  # this class takes fewer arguments than the first
            taken = inspect.signature(comet_ml.ExistingOfflineExperiment).parameters
            self.experiment_kwargs: dict[str, Any] = {
                name: value for name, value in self.experiment_kwargs.items() if name in taken
            }
        return super()._get_experiment(mode, experiment_id)

    def _remember(self) -> None:
        self._key = self.experiment.get_key()
        if self._folder:
            self._folder.note(comet=self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        if not (self._key and self._folder):
            return {}
        return {"key": self._key, "folder": str(self._folder.path.resolve())}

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
        self._remember()


def _by_step(runner: Any) -> Any:
    """Stand in for the runner. Catalyst logs at `batch_step`, which counts held-out batches too."""
    place = place_of(runner)
    return SimpleNamespace(batch_step=place.step, epoch_step=place.epoch, loader_key=place.loader)
