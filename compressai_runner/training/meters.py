"""Running means that stay on the device until they are read."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

Totals = dict[str, tuple[float, float]]


class Meter:
    """Keeps a weighted mean. With `finite_only`, it ignores NaN and infinity from skipped steps."""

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
        """Return the weighted sum and the sum of the weights. This waits for the device."""
        return float(self.total), float(self.weight)

    @property
    def mean(self) -> float:
        return mean(*self.totals())

    def compute(self) -> tuple[float, float]:
        """Return (mean, standard deviation) like Catalyst's meters. The second is always NaN."""
        return self.mean, math.nan


def _plus(total: Any, value: Tensor, weight: float) -> Tensor:
    return torch.add(torch.as_tensor(total, dtype=torch.float64), value, alpha=weight)


def meter_totals(meters: Mapping[str, Any]) -> Totals:
    """Return each meter's (total, weight), also for a Catalyst AdditiveMetric among them."""
    return {
        name: m.totals() if isinstance(m, Meter) else (float(m.mean) * m.num_samples, m.num_samples)
        for name, m in meters.items()
    }


def mean(total: float, weight: float) -> float:
    return total / weight if weight else math.nan


def reduce_totals(ranks: Iterable[Totals]) -> Totals:
    """Add up each metric's (total, weight) over several ranks or batches."""
    summed: Totals = defaultdict(lambda: (0.0, 0.0))
    for totals in ranks:
        for name, (total, weight) in totals.items():
            summed[name] = (summed[name][0] + total, summed[name][1] + weight)
    return dict(summed)


def is_scalar(value: Any) -> bool:
    """Return whether a value is a real number, or a tensor or array with one element."""
    if isinstance(value, numbers.Real):
        return True
    return hasattr(value, "shape") and math.prod(value.shape) == 1


def to_floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return the scalars among `metrics` as floats. Those on a GPU are copied in one transfer."""
    scalars = {name: value for name, value in metrics.items() if is_scalar(value)}
    remote = [n for n, v in scalars.items() if isinstance(v, Tensor) and v.device.type != "cpu"]
    if remote:
        values = torch.stack([scalars[name].detach().double().reshape(()) for name in remote])
        scalars |= zip(remote, values.tolist(), strict=True)
    return {n: float(v.item() if hasattr(v, "item") else v) for n, v in scalars.items()}
