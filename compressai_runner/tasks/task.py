"""The base class of the tasks that a CompressionRunner trains."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec


class Task:
    """Defines what one training or validation step computes.

    A subclass must write `loss`, and also `codec` if the run has inference loaders. The runner
    passes `model`, and `models` (all of them, by name), to a constructor that names them. It
    applies mixed precision and compilation from outside, so a task need not handle either.
    """

    #: The metrics whose sum the built-in step minimises. No two may reach the same parameter.
    _minimised: tuple[str, ...] = ("loss", "aux_loss")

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


def has_codec(task: Task) -> bool:
    """Return whether a task has a `codec` method of its own."""
    return type(task).codec is not Task.codec
