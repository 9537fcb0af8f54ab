"""The built-in learning-rate schedules."""

from typing import Annotated, Any, Literal

from pydantic import Field
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from compressai_runner.config.schema import NonNegative, Whole
from compressai_runner.support.errors import InputError


class WarmupDecay(LRScheduler):
    """Linear warm-up, a constant rate, then linear decay to zero over the last `decay` of the run.

    Warm-up takes at most a tenth of the run. The rate depends on the step and the run's length
    alone, so an extended run follows the schedule of its new length.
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
    """Lowers the rate when the metric `monitor` has stalled for `patience` epochs."""
    return ReduceLROnPlateau(
        optimizer, mode or "min", factor, patience, threshold=threshold, min_lr=min_lr
    )
