"""What a CompressionRunner asks of a task."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec


class Task:
    """What one step computes. Precision and compilation are applied to it from outside."""

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Scalar metrics of one batch, with no I/O and no `.item()`.

        `loss` is minimised, and so is `aux_loss` if it is there.
        """
        raise NotImplementedError

    def codec(self) -> Codec:
        """The model as a Codec, for inference loaders."""
        raise NotImplementedError(f"{type(self).__name__} has no codec() for inference loaders")

    def check(self, loaders: Mapping[str, Any]) -> dict[str, list[str]]:
        """Raise InputError for what cannot work. May return the metric names of each loader."""
        return {}


def has_codec(task: Task) -> bool:
    """Return whether a task has a `codec` method of its own."""
    return type(task).codec is not Task.codec
