"""Measures how much two computations of a step differ, and sets how much they may."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compressai_runner.support.console import percent

Named = Sequence[tuple[str, Tensor]]

# A layer with less than this share of the whole gradient is measured against that share, since its
# own gradient may be nothing but rounding.
_SMALLEST_SHARE = 1e-6


@dataclass(frozen=True)
class Distance:
    """The relative errors of the loss, and of each layer's gradient as a vector.

    One error for the whole model's gradient would hide the entropy model's. That is thousands of
    times smaller than the decoder's, and yet Adam and SOAP give it steps of the same size.
    """

    loss: float
    layers: Mapping[str, float] = field(default_factory=dict)

    @staticmethod
    def largest(distances: Sequence["Distance"]) -> "Distance":
        """Return the largest error in the loss, and in each layer, over several distances."""
        layers = {name: max(d.layers[name] for d in distances) for name in distances[0].layers}
        return Distance(max(each.loss for each in distances), layers)


@dataclass(frozen=True)
class Tolerance:
    """The relative errors that are allowed."""

    loss: float
    gradient: float
    #: The measured effect of rounding on this step. Three times that is allowed on top.
    rounding: Distance = Distance(0.0)

    def worst(self, distance: Distance) -> tuple[str | None, float, float]:
        """Return (layer, error, limit) where error / limit is largest. Layer None is the loss."""
        known = self.rounding
        candidates: list[tuple[str | None, float, float]] = [
            (None, distance.loss, self.loss + 3 * known.loss)
        ]
        for layer, error in distance.layers.items():
            candidates.append((layer, error, self.gradient + 3 * known.layers.get(layer, 0.0)))
        return max(candidates, key=lambda each: each[1] / each[2])

    def excess(
        self, distance: Distance, loss: str = "the loss", of_layer: str = "the gradient of"
    ) -> str | None:
        """Describe the error that goes furthest beyond this tolerance, or return None."""
        layer, error, limit = self.worst(distance)
        what = loss if layer is None else f"{of_layer} {layer}"
        if math.isinf(error):
            return f"{what} is not finite in one of the two"
        if error > limit:
            return f"{what} differs by {percent(error)}, where {percent(limit)} is allowed"
        return None


# docs/benchmarks.md has the measurements behind these.
FLOAT32 = Tolerance(loss=1e-4, gradient=5e-3)
HALF = Tolerance(loss=1e-2, gradient=0.4)
REPLAY = Tolerance(loss=1e-5, gradient=1e-2)


@dataclass(frozen=True)
class Finding:
    """What the check of one speed-up found. `problem` is None if it matched."""

    problem: str | None = None
    distance: Distance | None = None
    tolerance: Tolerance = FLOAT32

    def as_record(self) -> dict[str, Any]:
        """Return the finding in the form that run.json stores."""
        if self.distance is None:
            return {"problem": self.problem}
        layers = self.distance.layers
        _, error, limit = self.tolerance.worst(self.distance)
        return {
            "problem": self.problem,
            "loss": self.distance.loss,
            "gradient": max(layers.values(), default=0.0),
            "layer": max(layers, key=layers.__getitem__, default=None),
            "share_of_tolerance": error / limit,
        }


def relative_errors(found: Named, expected: Named) -> dict[str, float]:
    """Return, for each layer, the norm of the difference divided by the norm of `expected`.

    Tensors form one layer if their names differ only after the last dot. That is because the bias
    before a batch norm has no true gradient, and by itself would always look wrong. This function
    waits for the device once.
    """
    if not expected:
        return {}
    ours, theirs = ([_real(tensor) for _, tensor in side] for side in (found, expected))
    sides = (torch._foreach_sub(ours, theirs), ours, theirs)  # noqa: SLF001
    norms = torch.stack([torch.stack(torch._foreach_norm(side)) for side in sides]).T.tolist()  # noqa: SLF001
    squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for (name, _), three in zip(expected, norms, strict=True):
        layer = name.rpartition(".")[0] or name
        squares[layer] = [a + b * b for a, b in zip(squares[layer], three, strict=True)]
    whole = sum(size for _, _, size in squares.values() if math.isfinite(size))
    floor = max(_SMALLEST_SHARE**2 * whole, 1e-60)
    errors = {}
    for layer, (difference, own_size, size) in squares.items():
        if math.isfinite(own_size) and math.isfinite(size):
            errors[layer] = math.sqrt(difference / max(size, floor))
        else:
            errors[layer] = math.inf if math.isfinite(own_size) or math.isfinite(size) else 0.0
    return errors


def largest_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error among pairs of losses or other metrics."""
    named = ([(str(n), tensor) for n, tensor in enumerate(side)] for side in (found, expected))
    return max(relative_errors(*named).values(), default=0.0)


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).float()
