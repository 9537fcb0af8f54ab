"""What steps, callbacks and loggers see of a run."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from catalyst import dl
from torch import Tensor, nn
from torch.optim import Optimizer

from compressai_runner.config.components import CALLBACKS
from compressai_runner.config.schema import Settings
from compressai_runner.models import weights
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.training.engine import Engine
from compressai_runner.training.hooks import Extensions
from compressai_runner.training.meters import Meter, is_scalar
from compressai_runner.training.stage import Stage
from compressai_runner.training.superlogger import Superlogger
from compressai_runner.training.updater import Updater


class Context(Superlogger, dl.Runner):
    engine: Engine
    updater: Updater
    loaders: dict[str, Any]
    loader_key: Any  # None until the first loader starts
    batch_metrics: dict[str, Any]
    loader_metrics: dict[str, Any]
    epoch_metrics: dict[str, dict[str, Any]]
    experiment_metrics: dict[int, Any]
    _logdir: str | Path | None

    def __init__(self, model: Any = None, engine: Any = None) -> None:
        #: Scratch space that extensions share. It is not saved; a `state_dict` is.
        self.memo: dict[str, Any] = {}
        self.extensions = Extensions(self, self.memo)
        super().__init__(model=model, engine=engine)
        self.settings = Settings()
        self.folder: RunFolder | None = None
        #: Optimiser steps so far, counting the one in progress.
        self.step = 0
        self.total_steps: int | None = None
        self._stage = Stage()
        #: The checkpoint that this attempt began with, if any.
        self.started_from: Path | None = None
        self.batch_meters: dict[str, Meter] = {}
        #: The last training metrics that were logged, as floats.
        self.step_metrics: dict[str, float] = {}
        #: Metric names by loader, where they are known before the loader has run.
        self.expected_metrics: dict[str, Collection[str]] = {}
        self.frozen_at_start: list[str] = []
        self._added: dict[str, Any] = {}
        self._training_weights: dict[str, weights.Weights] | None = None

    @property
    def callbacks(self) -> dict[Any, Any]:
        return self.extensions.named

    @callbacks.setter
    def callbacks(self, callbacks: Mapping[Any, Any]) -> None:
        self.extensions.replace(callbacks)

    @property
    def models(self) -> dict[str, nn.Module]:
        """Every model by name, unwrapped. A lone one is called `model`."""
        named = by_name(self.model, "model")
        return {name: weights.unwrap(model) for name, model in named.items()}

    @property
    def model_module(self) -> Any:
        """The main model, without DataParallel, DDP or compilation around it."""
        models = self.models
        return models["model"] if "model" in models else next(iter(models.values()))

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return by_name(self.optimizer, "net")

    @property
    def schedulers(self) -> dict[str, Any]:
        return by_name(self.scheduler, "net")

    @property
    def known_metrics(self) -> dict[str, Collection[str] | None]:
        return {name: self.expected_metrics.get(name) for name in (*self.loaders, "_epoch_")}

    def update(self, loss: Tensor, *optimizers: str) -> None:
        """Minimise `loss` with the named optimisers, or with all. Call it from `train_step`."""
        self.updater.update(loss, optimizers)

    def stop(self) -> None:
        """End the run early: the current epoch is validated, coded and saved first."""
        self.need_early_stop = True

    def _update_batch_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Report this batch's metrics, each a mean over its samples."""
        self.batch_metrics.update(metrics)
        for name, value in metrics.items():
            if is_scalar(value):
                if name not in self.batch_meters:
                    self.batch_meters[name] = Meter(finite_only=self.is_train_loader)
                reading = value.detach() if isinstance(value, Tensor) else value
                self.batch_meters[name].update(reading, self.batch_size)

    def extend(self, extension: Any, name: str | None = None) -> Any:
        """Add a callback, or any object with hooks, for this run and the later ones."""
        extension = CALLBACKS.build(extension, f"callbacks.{name or 'new'}")
        name = name or type(extension).__name__
        if name in self.callbacks:
            raise InputError(f"there is an extension '{name}' already. Give this one another name.")
        self.callbacks = self.callbacks | {name: extension}
        self._added[name] = extension
        return extension

    def remove_extension(self, name: str) -> Any:
        extension = self[name]
        self.callbacks = {key: value for key, value in self.callbacks.items() if key != name}
        self._added.pop(name, None)
        return extension

    def __getitem__(self, name: str) -> Any:
        """The extension of that name."""
        if name not in self.callbacks:
            raise KeyError(f"no extension '{name}'. {suggest(name, map(str, self.callbacks))}")
        return self.callbacks[name]

    def __contains__(self, name: str) -> bool:
        return name in self.callbacks

    def freeze(self, *names: str) -> None:
        """Stop training these parts: modules (`g_a`), globs (`*.bias`) or whole named models."""
        self._set_trainable(names, False)

    def unfreeze(self, *names: str) -> None:
        self._set_trainable(names, True)

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """The main model's parameters by their own names; the others' under their model's name."""
        main = self.model_module
        return {
            key: parameter
            for name, model in self.models.items()
            for key, parameter in model.named_parameters("" if model is main else name)
        }

    def frozen_names(self) -> list[str]:
        return [key for key, value in self.named_parameters().items() if not value.requires_grad]

    def _set_trainable(self, names: Collection[str], trainable: bool) -> None:
        named = self.named_parameters()
        parts = [name for name in names if name not in self.models]
        chosen = [named[key] for key in weights.select(named, parts, "freeze")]
        chosen += [
            p for name in names if name in self.models for p in self.models[name].parameters()
        ]
        for parameter in chosen:
            parameter.requires_grad_(trainable)
            parameter.grad = None

    @contextlib.contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Inside, the models hold the weights that are scored and exported (EMA's, for one).

        Training's own come back afterwards, so evaluating never changes the course of training.
        """
        if self._training_weights is not None:
            yield
            return
        self._training_weights = {name: weights.snapshot(m) for name, m in self.models.items()}
        try:
            self._take_evaluation_weights()
            # Only what was just replaced goes back. A callback's own changes, in here, are meant.
            self._training_weights = {
                name: weights.differing(self._training_weights[name], model.state_dict())
                for name, model in self.models.items()
            }
            yield
        finally:
            for name, model in self.models.items():
                weights.overwrite(model, self._training_weights[name])
            self._training_weights = None

    def _take_evaluation_weights(self) -> None:
        self.extensions.call("before_evaluation")

    def set_weights(self, states: Mapping[str, weights.Weights]) -> None:
        """Replace the weights for good, even from inside `evaluation_weights`."""
        for name, state in states.items():
            weights.overwrite(self.models[name], state)
            if self._training_weights is not None:
                self._training_weights[name] = {}
        self.extensions.call("after_load_weights")


def by_name(components: Any, default: str) -> dict[str, Any]:
    """One component, or several by name, always as a mapping. A `type` key marks one's config."""
    if isinstance(components, Mapping) and "type" not in components:
        return {name: value for name, value in components.items() if value is not None}
    return {} if components is None else {default: components}
