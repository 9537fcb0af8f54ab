"""The levels at which a task trains one model, each with its lambda."""

from collections.abc import Generator, Mapping
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.learned.rate_control import (
    RateArgument,
    checked_levels,
    rate_control,
)
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.patching import patched


class Levels:
    """Draws levels as tensors, so that a compiled step or a replayed graph draws anew each time."""

    def __init__(self, model: Any, keys: Mapping[str, Any]) -> None:
        self.control = control = rate_control(model, keys)
        with blaming(key="task.levels"):
            self.trained = checked_levels(control.count, keys.get("levels"))
        if not (control.lambdas or keys.get("own_loss")):
            raise InputError("give each level's lambda, or the first and the last.", "task.lmbdas")
        lambdas = control.lambdas or [0.0] * control.count
        if len(lambdas) != control.count:
            raise InputError(f"it has {control.count} gains for {len(lambdas)} lambdas.", "model")
        device = next(model.parameters()).device
        self.lambdas = torch.tensor(lambdas, device=device)
        self._trained = torch.tensor(self.trained, device=device)

    def draw(self, count: int) -> Tensor:
        """Return so many random levels."""
        places = torch.randint(len(self._trained), (count,), device=self._trained.device)
        return self._trained.index_select(0, places)

    def remarks(self) -> list[str]:
        """Return a line on the values that the model's argument takes, if it has one."""
        if not isinstance(control := self.control, RateArgument):
            return []
        values = listed([f"{control.values[level]:g}" for level in self.trained])
        return [f"levels: {control.name} = {values}"]

    def each_in_turn(self) -> Generator[None, None, None]:
        """Make `draw` give each level in turn, if they may take other ways through the model.

        The highest comes first, since a model that has too few levels fails on it.
        """
        if isinstance(self.control, RateArgument):
            for level in sorted(self.trained, reverse=True):
                with patched(self, "_trained", self._trained.new_tensor([level])):
                    yield
