"""Prepares a model for a trial run, and restores its state afterwards."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.models.entropy import entropy_models
from compressai_runner.support.snapshot import Snapshot

_LINEAR = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
# The target standard deviation of a layer's output, in quantiser steps, and the largest gain.
_SPREAD, _MAX_GAIN = 1.5, 100


@contextlib.contextmanager
def restored(owners: Iterable[Any], *, keep_new: bool = False) -> Iterator[None]:
    """Restore the weights, buffers, tables, attributes and other `Snapshot` state after a block.

    A lazy layer stays initialised. With `keep_new`, so does any other layer that adds attributes,
    parameters or submodules to itself at its first call.
    """
    owners = list(owners)
    parts = [p for o in owners for p in (o.modules() if isinstance(o, nn.Module) else [o])]
    before = [_members(part) for part in parts]
    were_lazy = [any(map(is_lazy, members.values())) for members in before]
    snapshot = Snapshot(owners)
    try:
        yield
    finally:
        completed = [
            vars(part)
            for part, members, was_lazy in zip(parts, before, were_lazy, strict=True)
            if was_lazy or (keep_new and _members(part).keys() - members.keys())
        ]
        snapshot.restore(except_for=[*completed, *(v for each in completed for v in each.values())])


def _members(owner: Any) -> dict[str, Any]:
    attributes = vars(owner)
    registered = (attributes.get(k, {}) for k in ("_parameters", "_buffers", "_modules"))
    return {k: v for group in (attributes, *registered) for k, v in group.items() if v is not None}


@torch.no_grad()
def rescale_activations(model: nn.Module, forward: Callable[[], Any]) -> None:
    """Scale each layer's weights, in one call of `forward`, so its output spans a few integers.

    Otherwise an untrained model's latents all round to zero, and any two quantisers would agree.
    """
    fixed = {p for module in entropy_models(model).values() for p in module.parameters()}
    for parameter in model.parameters():
        if parameter not in fixed and parameter.is_floating_point() and not parameter.any():
            parameter.normal_(std=0.1)  # a gate that starts at zero would hide its branch
    linear = (module for module in model.modules() if isinstance(module, _LINEAR))
    layers = [layer for layer in linear if "weight" in dict(layer.named_parameters(recurse=False))]
    waiting = {id(layer.weight) for layer in layers}  # which a twin's layer is known by too

    def rescale(layer: nn.Module, inputs: Any, output: Any) -> Any:
        if id(layer.weight) not in waiting or not isinstance(output, Tensor):
            return output
        waiting.remove(id(layer.weight))
        if not (spread := output.float().std(correction=0).item()) > 0:
            return output
        gain = min(_SPREAD / spread, _MAX_GAIN)
        for parameter in layer.parameters(recurse=False):
            parameter.mul_(gain)
        return output * gain

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(rescale))
        forward()
