"""The built-in learning-rate schedules."""

from typing import Annotated, Any, Literal

from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from compressai_runner.config.schema import NonNegative, Whole
from compressai_runner.support.errors import InputError


class WarmupDecay(LRScheduler):
    """Warms the learning rate up linearly, holds it, and then decays it linearly to zero.

    The rate depends only on the step and the run's length, so an extended run follows the schedule
    of its new length.

    Args:
        optimizer: The optimiser to schedule. The runner passes it.
        total_steps: The run's length in optimiser steps. The runner passes it.
        warmup: The number of warm-up steps. Warm-up takes at most a tenth of the run.
        decay: The fraction of the run, at its end, over which the rate falls to zero.

    Raises:
        InputError: If `total_steps` is None, because the run's length is not known.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int | None = None,
        warmup: Whole = 200,
        decay: Annotated[float, Field(ge=0, le=1)] = 0.5,
    ) -> None:
        if total_steps is None:
            raise InputError("it needs the run's length. Give `steps`, or loaders with a length.")
        self.total_steps = total_steps
        self.warmup_steps = max(1, min(warmup, total_steps // 10))
        self.decay_steps = max(1.0, decay * total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        rising = (self.last_epoch + 1) / self.warmup_steps
        falling = max(0, self.total_steps - self.last_epoch) / self.decay_steps
        return [base * min(1.0, rising, falling) for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["steps"]
        groups = zip(self.optimizer.param_groups, self.base_lrs, strict=True)
        self.base_lrs = [group.get("initial_lr", given) for group, given in groups]
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr


def plateau(
    optimizer: Optimizer,
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1,
    patience: Whole = 10,
    threshold: NonNegative = 1e-4,
    min_lr: NonNegative = 0.0,
    mode: Literal["min", "max"] | None = None,
) -> ReduceLROnPlateau:
    """Lower the learning rate when the metric `monitor` stalls for more than `patience` epochs.

    `monitor` is a key beside these arguments in the config, which the runner reads. By default it
    is the loss of the first validation loader, or else of the first loader.

    Args:
        optimizer: The optimiser to schedule. The runner passes it.
        factor: The number that the learning rate is multiplied by at each reduction.
        patience: The number of epochs without improvement that are tolerated. Only epochs that
            measure the metric count.
        threshold: The smallest relative change that counts as an improvement.
        min_lr: The lower bound of the learning rate.
        mode: `min` if lower values are better, or `max` if higher ones are. By default the runner
            infers it from `monitor`, and without that it is `min`.

    Returns:
        A `torch.optim.lr_scheduler.ReduceLROnPlateau`.
    """
    return ReduceLROnPlateau(
        optimizer, mode or "min", factor, patience, threshold=threshold, min_lr=min_lr
    )
