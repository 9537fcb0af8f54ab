"""CompressionRunner: trains a Task, and scores it on real bitstreams."""

import contextlib
from typing import Any, ClassVar

from torch import Tensor

from compressai_runner.config import defaults
from compressai_runner.curves.result.result import Content, Row
from compressai_runner.curves.result.result_file import read_json
from compressai_runner.media.item import Picture
from compressai_runner.models.weights.updating import update_tables
from compressai_runner.runners.base import BaseRunner
from compressai_runner.runners.views import viewing
from compressai_runner.tasks.task import Task, has_codec
from compressai_runner.training.inference import Inference
from compressai_runner.training.step.built_in import Step


@viewing("run_components", "task")
@viewing("inference_scoring", "coded")
class CompressionRunner(BaseRunner):
    """A `BaseRunner` that trains a `Task`, and scores it on real bitstreams.

    Without an `optimizer`, it uses the default recipe: SOAP with warm-up and decay.

    Args:
        model: The model, or several by name. `train` can give it instead.
        engine: A device's name, a config's `engine` section, or a Catalyst engine.

    Attributes:
        task: The `Task`, which is built when the run starts.
        results: The latest result of each inference loader, as in `eval/<loader>.json`.
        coded: A pair for each image of the current inference batch: the original picture, and its
            decoded pixels at the middle rate point.
    """

    _default_callbacks: ClassVar[dict[str, Any]] = defaults.COMPRESSION_CALLBACKS
    _default_clip = 1.0

    task: Task
    coded: list[tuple[Picture, Tensor]]

    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model, engine)
        self._assembly.task = "image"
        self.inference_scoring = Inference(
            self.run_state, self.run_components, self.superlogger, {}
        )
        self.results: dict[str, dict[str, Any]] = {}

    def train(self, *, task: Any = None, **arguments: Any) -> None:  # type: ignore[override]
        """Train a codec, or resume the run that `logdir` holds.

        Args:
            task: A task's name or config, a factory, or a ready Task. By default, `image`.
            **arguments: Those of `BaseRunner.train`.

        Raises:
            InputError: If a setting, the model, the data or a checkpoint cannot be used.
            RunError: If the run has started and cannot go on.
        """
        self._assembly.task = task or self._assembly.task
        super().train(**arguments)

    def train_step(self, batch: Any) -> dict[str, Tensor]:
        """Minimise the task's loss on a batch, with all the speed-ups that passed their check.

        Args:
            batch: The batch, on the device.

        Returns:
            The task's metrics.
        """
        metrics = self._step(batch)
        self.update_batch_metrics(metrics)
        return metrics

    def valid_step(self, batch: Any) -> dict[str, Tensor]:
        """Compute the task's loss on a batch.

        Args:
            batch: The batch, on the device.

        Returns:
            The task's metrics.
        """
        metrics = self.task.loss(batch)
        self.update_batch_metrics(metrics)
        return metrics

    def infer_step(self, batch: Any) -> list[Row]:
        """Code a batch to bytes and back with the task's codec, and measure it.

        Args:
            batch: Images, or one clip.

        Returns:
            A row of the result for each image and rate point.
        """
        return self.inference_scoring.score(batch)

    def get_optimizer(self, model: Any) -> Any:
        return defaults.OPTIMIZERS if self._optimizer is None else self._optimizer

    def get_scheduler(self, optimizer: Any) -> Any:
        by_default = self._optimizer is None and self._scheduler is None
        return defaults.SCHEDULERS if by_default else self._scheduler

    def on_loader_start(self, runner: Any) -> None:
        super().on_loader_start(runner)
        if self.is_infer_loader and has_codec(self.task):
            self.inference_scoring.start(self.task.codec())

    def on_batch_start(self, runner: Any) -> None:
        super().on_batch_start(runner)
        self.coded = []

    def _build(self) -> None:
        super()._build()
        parts = self.run_state, self.run_components, self.superlogger
        self.results, self.inference_scoring = {}, Inference(*parts, self.hparams)

    def _speedups(self, batches: int | None, earlier: Any) -> contextlib.AbstractContextManager:
        self._step = Step(self.run_state, self.run_components, self.extensions, batches, earlier)
        self._session.checkpoints.speedup_record = self._step.record
        return self._step.running()

    def _loader_scores(self) -> dict[str, float]:
        if not (self.is_infer_loader and has_codec(self.task)):
            return {}
        if scores := self.inference_scoring.finish():
            self.results[self.loader_key] = self.inference_scoring.results[
                self.loader_key
            ].as_json()
        return scores

    def _after_run(self) -> None:
        super()._after_run()
        for model in self.models.values():
            update_tables(model)  # so that it is ready to code
        for name in self.loaders.keys() - self.results.keys():
            if self.folder and self.folder.result(name).exists():
                self.results[name] = Content(read_json(self.folder.result(name)))
