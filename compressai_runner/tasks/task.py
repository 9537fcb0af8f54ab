"""The base class of the tasks that a CompressionRunner trains."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from compressai_runner.codecs.codec import Codec
from compressai_runner.config.registry import accepted_arguments
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.models.outputs import as_dict
from compressai_runner.store.checkpoint import Checkpoint
from compressai_runner.tasks.checks.plan import Plan

#: Takes an optimiser step on a batch, and returns its metrics. It is also told whether most such
#: batches have this form, and so can share a CUDA graph.
Update = Callable[[Any, bool], dict[str, Any]]


class Task:
    """Defines what one training or validation step computes.

    A subclass must write `loss`, and also `codec` if the run has inference loaders. The runner
    passes `model`, and `models` (all of them, by name), to a constructor that names them. It
    applies mixed precision and compilation from outside, so a task need not handle either.

    Attributes:
        minimised: The metrics whose sum the built-in step minimises, in one backward pass. No two
            may reach the same parameter.
        default_models: The configs of the further models that the task needs, by name. The runner
            builds those that a run does not give. A class, or a function that returns a model, does
            in place of a config. `runner.model` is then a dict, and `model_module` the main one.
        default_optimizers: The configs of those models' optimisers, by the same names. The runner
            adds one where no optimiser of the run trains that model.
    """

    minimised: ClassVar[tuple[str, ...]] = ("loss", "aux_loss")
    default_models: ClassVar[Mapping[str, Any]] = {}
    default_optimizers: ClassVar[Mapping[str, Any]] = {}
    #: What it codes, and in which sample format.
    medium: Medium = IMAGES

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Compute the loss and the other metrics of one batch.

        It must do no I/O and call no `.item()`, since it may be compiled or run as a CUDA graph.

        Args:
            batch: A training or validation batch, on the device.

        Returns:
            Scalar tensors by name. `loss` is minimised, and so is `aux_loss` if it is there.

        Raises:
            NotImplementedError: If the subclass has not written this method.
        """
        raise NotImplementedError

    def codec(self) -> Codec:
        """Wrap the model as a `Codec`, which inference loaders and `evaluate` score.

        Returns:
            A codec that uses the model's current weights.

        Raises:
            NotImplementedError: If the subclass has not written this method.
        """
        raise NotImplementedError(f"{type(self).__name__} has no codec() for inference loaders")

    def check(self, loaders: Mapping[str, Any]) -> dict[str, list[str]]:
        """Check, before the run starts, that the task can work with these loaders.

        Args:
            loaders: The run's loaders, by name.

        Returns:
            The names of the metrics that `loss` gives, by loader, so that a misspelt monitor is
                found early. Any loader may be left out, and by default all are.

        Raises:
            InputError: In a subclass, if the model, the settings or a loader cannot work.
        """
        return {}

    def training_callbacks(self) -> dict[str, Any]:
        """Give the callbacks that the task needs in a run that trains, such as an annealing.

        Returns:
            Callbacks or extensions, by name. Their `state_dict`s are saved in checkpoints. A value
                that one changes for `loss` should be a tensor that it fills in place, since a new
                number makes the step be compiled or recorded again.
        """
        return {}

    # The rest is between the package and its own tasks, and may change.

    #: The method that `engine.compile` compiles, and why the step cannot be a CUDA graph.
    compiled_method = "loss"
    graph_obstacle: str | None = None
    #: Whether `train_on` calls `update` only once.
    steps_once = True

    def excerpt(self, batch: Any) -> Any:
        """Return enough of a batch for the checks in a run, which copy it and keep it."""
        return batch

    def train_on(self, batch: Any, update: Update) -> dict[str, Any]:
        """Have the built-in step train on a batch, and return its metrics."""
        return update(batch, True)

    @classmethod
    def medium_for(cls, keys: Mapping[str, Any]) -> Medium:
        """Return the medium that these keys ask for. The loaders and the model are built for it.

        A constructor that names only one of `channels` and `peak` means something else by it.
        """
        for each in cls.__mro__[:-1]:
            if len(inspect.signature(each).parameters.keys() & {"channels", "peak"}) == 1:
                return cls.medium
        return cls.medium.changed(**{key: keys.get(key) for key in cls.medium.options})

    @classmethod
    def codec_for(cls, model: Any, keys: Mapping[str, Any], *, trained_so: bool = True) -> Codec:
        """Return the codec of a task with these keys. `trained_so` says it made the weights."""
        return cls(**accepted_arguments(cls, {**keys, "model": model})).codec()

    def check_remarks(self) -> list[str]:
        """Return the lines that `check` has left for the run to print."""
        return []

    def check_model(self, plan: Plan) -> list[str]:
        """Try the model before a new run, and return warnings. Fatal faults raise `InputError`."""
        return []

    def check_weights(self, checkpoint: Checkpoint, source: str) -> None:
        """Raise `InputError` if the weights that were just loaded from there do not suit it."""

    def named(self, output: Any) -> Any:
        """Return what the model's `forward` gave, under the names by which the task reads it."""
        return as_dict(output)

    def keys_of_weights(self) -> dict[str, Any]:
        """Return the keys that checkpoints record, since a run from Python has no config."""
        return {}

    def keys_of_objective(self) -> dict[str, Any]:
        """Return the keys that say what is minimised, and that no attribute of theirs shows."""
        return {}

    def objective_id(self) -> str | None:
        """Return text that stays the same while losses can be compared, if it can tell."""
        return None

    def trained_metrics(self) -> list[str]:
        """Return the names of the metrics that it trains for, which inference then measures too."""
        return []


def has_codec(task: Task) -> bool:
    """Return whether a task has a `codec` method of its own."""
    return type(task).codec is not Task.codec
