"""What an image task hands to its checks."""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compressai_runner.media.padding import Padding


@dataclass(frozen=True)
class Subject:
    """An image task, and the means to try it without data."""

    #: Its `model`, `loss` and `codec` are tried.
    task: Any
    padding: Padding
    #: Gives a batch of noise with sides of this length.
    noise: Callable[[int], Tensor]
    #: Makes training take each of its ways through the model in turn, if it has several.
    other_ways: Callable[[], Generator[None, None, None]]
    has_own_loss: bool
    penalties: Collection[str]

    @property
    def model(self) -> Any:
        return self.task.model

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def loss(self, side: int) -> Tensor:
        """Return the loss on a batch of noise."""
        return self.task.loss(self.noise(side))["loss"]
