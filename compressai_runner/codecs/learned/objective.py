"""The loss that a codec was trained for, as far as a search needs to know it."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field

from compressai_runner.config.distortion import Distortion
from compressai_runner.config.schema import Positive
from compressai_runner.support.errors import InputError


class Objective(BaseModel, frozen=True):
    """The loss `bpp + lambda * distortion`, with a lambda for each level, or one for all."""

    lmbdas: Annotated[list[Positive], Field(min_length=1)]
    distortion: Distortion = "mse"

    def lmbda_at(self, level: float | None) -> float:
        """Return a level's lambda. Between two levels, it is interpolated in its logarithm."""
        place = min(level or 0, len(self.lmbdas) - 1)
        low, high = self.lmbdas[int(place)], self.lmbdas[math.ceil(place)]
        return low * (high / low) ** (place % 1)


class SearchSettings(NamedTuple):
    steps: int
    objective: Objective

    def describe(self, level: float | None) -> dict[str, Any]:
        """Return what a rate point states, which are the arguments of `searching`."""
        loss = {"lmbda": self.objective.lmbda_at(level), "distortion": self.objective.distortion}
        return {"steps": self.steps, **loss}


def objective_of(
    task: Mapping[str, Any], of_levels: Sequence[float] | None, checkpoint: Mapping[str, Any]
) -> Objective | None:
    """Return what a task's keys minimise, or None unless that is the built-in loss alone."""
    is_built_in = task.get("loss") in (None, "rate_distortion") and not task.get("own_loss")
    kind = "variable_rate" if of_levels else "image"
    if not (is_built_in and task.get("type") == kind and (of_levels or task.get("lmbda"))):
        return None
    steered = checkpoint.get("callbacks", {}).get("_target_bpp", {}).get("gain", 1)
    try:
        lmbdas = [float(each) * float(steered) for each in of_levels or [task["lmbda"]]]
        return Objective(lmbdas=lmbdas, distortion=task.get("distortion") or "mse")
    except (TypeError, ValueError, InputError):  # which only a search needs to hear of
        return None
