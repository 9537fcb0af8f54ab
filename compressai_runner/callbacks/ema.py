"""An exponential moving average of the weights, which evaluation and checkpoints then use."""

from typing import Annotated, Any

import torch
from pydantic import Field

from compressai_runner.callbacks.base import Callback, Runner


class Ema(Callback):
    """Keeps a moving average of the weights, which the run then scores and exports.

    Args:
        decay: The share of the old average that each step keeps, from 0 to below 1.
        warmup: Whether to limit the decay at step n to `(1 + n) / (10 + n)`, so that the average
            soon forgets the initial weights.
    """

    def __init__(
        self, decay: Annotated[float, Field(ge=0, lt=1)] = 0.999, warmup: bool = True
    ) -> None:
        super().__init__()
        self.decay = decay
        self.warmup = warmup
        self._live: dict[str, torch.nn.Parameter] = {}
        self._average: dict[str, torch.Tensor] = {}

    def before_run(self, runner: Runner) -> None:
        self._live = {n: p for n, p in runner.named_parameters().items() if p.is_floating_point()}
        self.after_load_weights()

    def after_load_weights(self) -> None:
        self._average = {name: value.detach().clone() for name, value in self._live.items()}

    @torch.no_grad()
    def after_step(self, runner: Runner) -> None:
        if not self._live:  # added in mid-run
            self.before_run(runner)
        ceiling = (1 + runner.step) / (10 + runner.step) if self.warmup else 1.0
        weight = 1 - min(self.decay, ceiling)
        torch._foreach_lerp_([*self._average.values()], [*self._live.values()], weight)

    def after_loader(self, runner: Runner) -> None:
        if runner.is_train_loader:  # unlike machines round differently, and all ranks now score
            runner.engine.copy_from_main(self._average.values())

    @torch.no_grad()
    def before_evaluation(self) -> None:
        for name, parameter in self._live.items():
            parameter.copy_(self._average[name])

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._average.items():
            value.copy_(state["average"][name])
