"""MLflow. Catalyst's logger counts epochs, never resumes, and keeps only the last pictures."""

import contextlib
import re
from typing import Any

import numpy as np

from compressai_runner.config.reading import leaves
from compressai_runner.loggers.base import Place, place_of
from compressai_runner.loggers.tracker import Tracker, as_file
from compressai_runner.support.extras import import_extra
from compressai_runner.support.files import relative_name

_STATUS = {"failed": "FAILED", "interrupted": "KILLED"}


class MlflowRun(Tracker):
    """Logs to MLflow, by optimiser step. A resumed run goes on in its MLflow run.

    Args:
        experiment: The experiment's name.
        run: The run's name there. By default, its name here.
        tracking_uri: The store or server. By default, MLflow's own setting.
        registry_uri: The model registry, likewise.
        exclude: The names of settings not to log.
        log_batch_metrics: Whether to log the training steps' metrics.
        log_epoch_metrics: Whether to log each loader's means.

    Raises:
        InputError: If the `mlflow` extra is not installed.
    """

    name = "mlflow"

    def __init__(
        self,
        experiment: str = "compressai-runner",
        run: str | None = None,
        tracking_uri: str | None = None,
        registry_uri: str | None = None,
        exclude: list[str] | None = None,
        log_batch_metrics: bool = True,
        log_epoch_metrics: bool = True,
    ) -> None:
        super().__init__(log_batch_metrics, log_epoch_metrics)
        self.experiment, self.run, self.exclude = experiment, run, exclude or []
        self.tracking_uri, self.registry_uri = tracking_uri, registry_uri
        self._mlflow = import_extra("mlflow")

    @classmethod
    def taking_over(cls, stock: Any) -> "MlflowRun":
        places = stock.experiment, stock.run, stock.tracking_uri, stock.registry_uri
        return cls(*places, stock.exclude, stock.log_batch_metrics, stock.log_epoch_metrics)

    @property
    def logger(self) -> Any:
        return self._mlflow

    def open_run(self, key: str | None, title: str | None) -> str:
        mlflow = self._mlflow
        if self.tracking_uri:
            mlflow.set_tracking_uri(self.tracking_uri)
        if self.registry_uri:
            mlflow.set_registry_uri(self.registry_uri)
        mlflow.set_experiment(self.experiment)
        self._client = mlflow.MlflowClient()
        # Catalyst's constructor has started a run, which a resumed one has no use for.
        if key and (active := mlflow.active_run()) and (other := active.info.run_id) != key:
            mlflow.end_run()
            data = self._client.get_run(other).data
            if not (data.metrics or data.params or self._client.list_artifacts(other)):
                self._client.delete_run(other)
        run = mlflow.active_run()
        if key and not run:
            with contextlib.suppress(mlflow.MlflowException):  # deleted, or in another experiment
                run = mlflow.start_run(key)
        run = run or mlflow.start_run(run_name=self.run or title)
        self._id, self._params = run.info.run_id, dict(run.data.params)
        return self._id

    def log_hparams(self, hparams: dict[str, Any], runner: Any = None) -> None:
        """A parameter cannot change, so a later value, such as more `steps`, becomes a tag."""
        found = {
            _name(key.replace(".", "/")): str(value)
            for key, value in leaves(hparams)
            if not {*key.split(".")} & {*self.exclude}
        }
        new = {key: value for key, value in found.items() if key not in self._params}
        self._params |= new
        changed = {key: value for key, value in found.items() if value != self._params[key]}
        entities = self._mlflow.entities
        params = [entities.Param(*each) for each in new.items()]
        tags = [entities.RunTag(*each) for each in changed.items()]
        self._client.log_batch(self._id, params=params, tags=tags)

    def log_scalars(self, metrics: dict[str, float], scope: str, place: Place) -> None:
        named = {_name(f"{n}/{place.loader}/{scope}"): value for n, value in metrics.items()}
        self._mlflow.log_metrics(named, step=place.step, run_id=self._id)

    def log_image(self, tag: str, image: np.ndarray, runner: Any, scope: str | None = None) -> None:
        place = place_of(runner)
        self._client.log_image(self._id, image, key=_name(place.tagged(tag)), step=place.step)

    def log_figure(self, tag: str, figure: Any, runner: Any, scope: str | None = None) -> None:
        place = place_of(runner)
        file = relative_name(f"figures/{place.loader or ''}/{place.step:08d}/{tag}.html")
        self._client.log_figure(self._id, figure, str(file))

    def log_artifact(
        self,
        tag: str,
        runner: Any,
        artifact: object = None,
        path_to_artifact: str | None = None,
        scope: str | None = None,
    ) -> None:
        folder = "/".join(relative_name(tag).parts[:-1])
        with as_file(tag, artifact, path_to_artifact) as file:
            self._client.log_artifact(self._id, str(file), folder or None)

    def close_log(self) -> None:
        self._mlflow.end_run(_STATUS.get(self._status, "FINISHED"))


def _name(text: str) -> str:
    """Replace the characters that MLflow refuses, such as the `@` of `infer@kodak`."""
    return re.sub(r"[^A-Za-z0-9_./ -]", "_", text)
