"""Writes a linear codec into a path's layers, and makes all between them nearly the identity."""

import torch
from torch import Tensor

from compressai_runner.models.linear_start.filters import Filters, kernel_of
from compressai_runner.models.linear_start.path import Layer, Path

# The share of their first values that the path's weights, and the branches' last layers, keep.
_KEPT = 0.02
# The bias of a gate's sigmoid, and GDN's gamma on and off its diagonal.
_CLOSED, _GAMMA, _CROSS_GAMMA = -5, 1e-4, 1e-6
# The standard deviations by which a channel is raised in front of a rectifier.
_LIFT = 5


def quieten(path: Path) -> None:
    """Shrink the random weights, close the gates, and weaken GDN."""
    for module in {layer.module for layer in (*path.layers, *path.branches)}:
        for parameter in module.parameters():
            parameter.mul_(_KEPT)
    for gate in path.gates:
        if getattr(gate.module, "bias", None) is not None:
            gate.module.bias.fill_(_CLOSED)
    for gdn in path.passed:
        if hasattr(gdn, "gamma_reparam"):
            gamma = _GAMMA * torch.eye(len(gdn.gamma)) + _CROSS_GAMMA
            gdn.gamma.copy_(gdn.gamma_reparam.init(gamma.to(gdn.gamma)))


class Writer:
    """Sets the path's layers to the linear codec, plus what is left of their random weights."""

    def __init__(self, path: Path, filters: list[Filters], mean: Tensor) -> None:
        self._path, self._filters, self._mean = path, filters, mean
        exact = map(kernel_of, path.layers, filters, filters[1:])
        self._kernels = [a + b.weight.cpu() for a, b in zip(exact, path.layers, strict=True)]

    def write(self, gain: float, strengths: Tensor) -> None:
        """Give the latents this gain, which the layers share, and each its own strength too."""
        down, up = len(self._path.analysis), len(self._path.synthesis)
        shares = [1 / down] * down + [-1 / up] * up
        level, offset = 1.0, self._mean  # by which a layer's input is multiplied, and then raised
        for number, layer in enumerate(self._path.layers):
            given, wanted = self._filters[number : number + 2]
            ins = (layer.scales[0] // given.scale) ** 2
            outs = (layer.scales[1] // wanted.scale) ** 2
            weight = self._kernels[number] * gain ** shares[number]
            level *= gain ** shares[number]
            if number == down - 1:
                weight *= strengths.repeat_interleave(outs)[:, None, None, None]
            # What the input's offset adds through each tap, which must be taken off again.
            excess = torch.einsum("oikl,i->okl", weight, offset.repeat_interleave(ins))
            bias = -excess.sum((1, 2)) if number == 0 else torch.zeros(len(weight))
            if number and offset.any():  # a bias would be wrong at borders, and between phases
                weight[:, -1] -= excess / offset[-1]
            offset = self._mean if wanted is self._filters[-1] else _lift(layer, wanted, level)
            if layer.knee is not None:
                weight[-outs:], bias[-outs:] = 0, 0
            layer.weight.copy_(weight)
            if layer.module.bias is not None:
                layer.module.bias.copy_(bias + offset.repeat_interleave(outs))


def _lift(layer: Layer, outputs: Filters, level: float) -> Tensor:
    """Return the offsets that keep outputs clear of a rectifier. The last channel is constant."""
    if layer.knee is None:
        return torch.zeros_like(outputs.spread)
    offset = layer.knee + _LIFT * level * outputs.spread
    offset[-1] = offset.max()
    return offset
