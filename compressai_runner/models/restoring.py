"""Lends a model to a trial, and takes it back as it was."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.models.entropy import entropy_models
from compressai_runner.support.snapshot import Snapshot

_LINEAR = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
# In steps of the quantiser.
_SPREAD, _MAX_GAIN = 1.5, 100


@contextlib.contextmanager
def restored(owners: Iterable[Any], keep_new: bool = False) -> Iterator[None]:
    """Puts back weights, buffers, tables, attributes, and all else that a `Snapshot` holds.

    With `keep_new`, a layer that completes itself at its first call, as lazy ones do, stays whole.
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
    """Scales each layer, during one call of `forward`, so that its output spans a few integers.

    An untrained model's latents all round to zero, and then any two quantisers agree.
    """
    fixed = {p for module in entropy_models(model).values() for p in module.parameters()}
    for parameter in model.parameters():
        if parameter not in fixed and parameter.is_floating_point() and not parameter.any():
            parameter.normal_(std=0.1)  # a gate that starts shut would hide what lies behind it
    waiting = {m for m in model.modules() if isinstance(m, _LINEAR) and "weight" in m._parameters}

    def rescale(layer: nn.Module, inputs: Any, output: Any) -> Any:
        if layer not in waiting or not isinstance(output, Tensor):
            return output
        waiting.remove(layer)
        if not (spread := output.float().std(correction=0).item()) > 0:
            return output
        gain = min(_SPREAD / spread, _MAX_GAIN)
        for parameter in layer.parameters(recurse=False):
            parameter.mul_(gain)
        return output * gain

    with contextlib.ExitStack() as hooks:
        for layer in waiting:
            hooks.enter_context(layer.register_forward_hook(rescale))
        forward()
