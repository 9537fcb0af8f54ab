"""Running means that stay on the device until somebody reads them."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Totals = dict[str, tuple[float, float]]


class Meter:
    """A weighted mean. With `finite_only`, values of skipped steps (NaN, infinity) do not count."""

    def __init__(self, finite_only: bool = False, total: float = 0.0, weight: float = 0.0) -> None:
        self.finite_only = finite_only
        self.total: Any = total
        self.weight: Any = weight

    def update(self, value: Any, weight: float = 1) -> None:
        # Each operation here is a kernel launch, for each metric of each step.
        value = torch.as_tensor(value, dtype=torch.float64).detach().reshape(())
        if self.finite_only:
            value, raw = value.nan_to_num(0.0, 0.0, 0.0), value
            self.weight = _plus(self.weight, value == raw, weight)
        else:
            self.weight = self.weight + weight
        self.total = _plus(self.total, value, weight)

    def totals(self) -> tuple[float, float]:
        return float(self.total), float(self.weight)

    @property
    def mean(self) -> float:
        return mean(*self.totals())

    def compute(self) -> tuple[float, float]:
        """(mean, standard deviation), as Catalyst's meters answer. The second is not kept: NaN."""
        return self.mean, math.nan


def _plus(total: Any, value: Tensor, weight: float) -> Tensor:
    return torch.add(torch.as_tensor(total, dtype=torch.float64), value, alpha=weight)


def meter_totals(meters: Mapping[str, Any]) -> Totals:
    """Read our meters, and any Catalyst AdditiveMetric that a subclass has put among them."""
    return {
        name: m.totals() if isinstance(m, Meter) else (float(m.mean) * m.num_samples, m.num_samples)
        for name, m in meters.items()
    }


def mean(total: float, weight: float) -> float:
    return total / weight if weight else math.nan


def reduce_totals(ranks: Iterable[Totals]) -> Totals:
    summed: Totals = defaultdict(lambda: (0.0, 0.0))
    for totals in ranks:
        for name, (total, weight) in totals.items():
            summed[name] = (summed[name][0] + total, summed[name][1] + weight)
    return dict(summed)


def is_scalar(value: Any) -> bool:
    if isinstance(value, numbers.Real):
        return True
    return hasattr(value, "shape") and math.prod(value.shape) == 1


def to_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The scalars among `metrics`. Those on a GPU cross to the host together."""
    scalars = {name: value for name, value in metrics.items() if is_scalar(value)}
    remote = [n for n, v in scalars.items() if isinstance(v, Tensor) and v.device.type != "cpu"]
    if remote:
        values = torch.stack([scalars[name].detach().double().reshape(()) for name in remote])
        scalars |= zip(remote, values.tolist(), strict=True)
    return {n: float(v.item() if hasattr(v, "item") else v) for n, v in scalars.items()}
