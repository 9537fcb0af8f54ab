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
        update_meters([(self, value)], weight)

    def totals(self) -> tuple[float, float]:
        """Return the weighted sum and the sum of the weights. This waits for the device."""
        return float(self.total), float(self.weight)

    @property
    def mean(self) -> float:
        return mean(*self.totals())

    def compute(self) -> tuple[float, float]:
        """Return (mean, standard deviation) like Catalyst's meters. The second is always NaN."""
        return self.mean, math.nan


def update_meters(readings: Iterable[tuple[Any, Any]], weight: float) -> None:
    """Give each meter its value. Those that are alike share the kernels, to save launches."""
    alike = defaultdict(list)
    for meter, value in readings:
        if isinstance(meter, Meter):
            if not isinstance(value, Tensor):
                value = torch.as_tensor(value, dtype=torch.float64)
            alike[meter.finite_only, value.device, value.dtype].append((meter, value.reshape(())))
        else:
            meter.update(value, weight)
    for (finite_only, *_), pairs in alike.items():
        meters, values = zip(*pairs, strict=True)
        raw = torch.stack(values).detach().double()
        kept = raw.nan_to_num(0.0, 0.0, 0.0) if finite_only else raw
        counts = kept == raw if finite_only else torch.ones_like(raw)
        sums = [meter.total for meter in meters] + [meter.weight for meter in meters]
        sums = [torch.as_tensor(each, dtype=torch.float64) for each in sums]
        new = torch._foreach_add(sums, torch.cat([kept, counts]).unbind(), alpha=weight)  # noqa: SLF001
        for meter, total, count in zip(meters, new, new[len(meters) :], strict=False):
            meter.total, meter.weight = total, count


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
