"""CompressionRunner: trains a Task, and scores it on real bitstreams."""

import contextlib
from typing import Any, ClassVar

from torch import Tensor

from compressai_runner.callbacks.steering import SteerLambda
from compressai_runner.config import defaults
from compressai_runner.config.components import TASKS
from compressai_runner.curves.result.result import Row
from compressai_runner.curves.result.result_file import read_json
from compressai_runner.media.item import Picture
from compressai_runner.media.samples import SampleFormat
from compressai_runner.models.weights.updating import make_codable, update_tables
from compressai_runner.runners.adversaries import (
    is_adversarial,
    with_discriminator,
    with_its_optimizer,
)
from compressai_runner.runners.base import BaseRunner
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.sample_keys import samples_of
from compressai_runner.tasks.task import Task, has_codec
from compressai_runner.training.inference import Inference
from compressai_runner.training.step.built_in import Step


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
    _watches_loss = True

    task: Task

    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model, engine)
        self._task: Any = "image"
        self._inference = Inference(self)  # scores the inference loaders
        self.results: dict[str, dict[str, Any]] = {}
        self.coded: list[tuple[Picture, Tensor]] = []

    def train(self, *, task: Any = None, **arguments: Any) -> None:  # type: ignore[override]
        """Train a codec, or resume the run that `logdir` holds.

        Args:
            task: A task's name or config, a factory, or a ready Task. By default, `image`.
            **arguments: Those of `BaseRunner.train`.

        Raises:
            InputError: If a setting, the model, the data or a checkpoint cannot be used.
            RunError: If the run has started and cannot go on.
        """
        self._task = task or self._task
        super().train(**arguments)

    def train_step(self, batch: Any) -> dict[str, Tensor]:
        """Minimise the task's loss on a batch, with all the speed-ups that passed their check.

        Args:
            batch: The batch, on the device.

        Returns:
            The task's metrics.
        """
        metrics = self._step(batch)
        self._update_batch_metrics(metrics)
        return metrics

    def valid_step(self, batch: Any) -> dict[str, Tensor]:
        """Compute the task's loss on a batch.

        Args:
            batch: The batch, on the device.

        Returns:
            The task's metrics.
        """
        metrics = self.task.loss(batch)
        self._update_batch_metrics(metrics)
        return metrics

    def infer_step(self, batch: Any) -> list[Row]:
        """Code a batch to bytes and back with the task's codec, and measure it.

        Args:
            batch: Images, or one clip.

        Returns:
            A row of the result for each image and rate point.
        """
        return self._inference.score(batch)

    def get_optimizer(self, model: Any) -> Any:
        return defaults.OPTIMIZERS if self._optimizer is None else self._optimizer

    def get_scheduler(self, optimizer: Any) -> Any:
        by_default = self._optimizer is None and self._scheduler is None
        return defaults.SCHEDULERS if by_default else self._scheduler

    def on_loader_start(self, runner: Any) -> None:
        super().on_loader_start(runner)
        if self.is_infer_loader and has_codec(self.task):
            self._inference.start(self.task.codec())

    def on_batch_start(self, runner: Any) -> None:
        super().on_batch_start(runner)
        self.coded = []

    @property
    def _has_built_in_step(self) -> bool:
        return not self._overrides("train_step") and not self._overrides("handle_batch")

    @property
    def _samples(self) -> SampleFormat:
        return samples_of(self._task)

    def _model_specs(self) -> Any:
        given = super()._model_specs()
        return with_discriminator(given) if is_adversarial(self._task) else given

    def _optimizer_specs(self) -> Any:
        given = super()._optimizer_specs()
        return with_its_optimizer(given, self.models) if is_adversarial(self._task) else given

    def _task_callbacks(self) -> dict[str, Any]:
        if self._trains and isinstance(task := self.task, ImageTask) and task._rate_target:
            return {"_target_bpp": SteerLambda(task, task._rate_target)}
        return {}

    def _build_components(self) -> Task:
        super()._build_components()
        context = {"model": self.model_module, "models": self.models}
        context |= {"loss": self.criterion} if callable(self.criterion) else {}
        self.task = TASKS.build(self._task, "task", **context)
        if not isinstance(self.task, Task):
            found = type(self.task).__name__
            raise InputError(f"it gives a {found}. Subclass compressai_runner.Task.", "task")
        self.results, self._inference = {}, Inference(self)
        return self.task

    def _remarks(self) -> list[str]:
        return list(dict.fromkeys(self.task._remarks)) if isinstance(self.task, ImageTask) else []

    def _speedups(self, batches: int | None, earlier: Any) -> contextlib.AbstractContextManager:
        built_in = self._has_built_in_step and self._trains
        self._step = Step(self, self.task, batches, built_in, earlier)
        return self._step.running()

    def _speedup_record(self) -> dict[str, Any]:
        return {"engine": record} if (record := self._step.record()) else {}

    def _loader_scores(self) -> dict[str, float]:
        return self._inference.finish() if self.is_infer_loader and has_codec(self.task) else {}

    def _load_evaluation_weights(self) -> None:
        super()._load_evaluation_weights()
        for model in self.models.values():
            make_codable(model)

    def _after_run(self) -> None:
        super()._after_run()
        for model in self.models.values():
            update_tables(model)  # so that it is ready to code
        for name in self.loaders.keys() - self.results.keys():
            if self.folder and self.folder.result(name).exists():
                self.results[name] = read_json(self.folder.result(name))
