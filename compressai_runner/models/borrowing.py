"""Lends a model to a trial, and takes it back as it was."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.models.entropy import entropy_models

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set)
_LINEAR = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
# In steps of the quantiser.
_SPREAD, _MAX_GAIN = 1.5, 100


@contextlib.contextmanager
def restored(owners: Iterable[Any], keep_new: bool = False) -> Iterator[None]:
    """Puts back weights, buffers, tables and plain attributes, such as counters and cached masks.

    With `keep_new`, a layer that completes itself at its first call, as lazy ones do, stays whole.
    """
    parts = [p for o in owners for p in (o.modules() if isinstance(o, nn.Module) else [o])]
    states = [_State(part) for part in parts]
    try:
        yield
    finally:
        for state in states:
            state.put_back_tensors()
            if not (state.was_lazy or (keep_new and state.has_grown())):
                state.put_back_attributes()


class _State:
    def __init__(self, owner: Any) -> None:
        self._attributes = vars(owner)
        held = [self._attributes, *(v for v in vars(owner).values() if type(v) in _CONTAINERS)]
        self._containers = [(container, container.copy()) for container in held]
        self._members = self._members_now()
        tensors = [value for value in self._members.values() if isinstance(value, Tensor)]
        self.was_lazy = any(map(is_lazy, tensors))
        dense = [t for t in tensors if not is_lazy(t) and t.layout == torch.strided]
        self._tensors = [(t, t.data, t.data.clone()) for t in dense]

    def _members_now(self) -> dict[str, Any]:
        registered = (self._attributes.get(k, {}) for k in ("_parameters", "_buffers", "_modules"))
        groups = (self._attributes, *registered)
        return {k: v for group in groups for k, v in group.items() if v is not None}

    def has_grown(self) -> bool:
        return bool(self._members_now().keys() - self._members.keys())

    def put_back_tensors(self) -> None:
        for tensor, memory, values in self._tensors:
            tensor.data = memory  # CompressAI's masked layers give their weights new memory
            if not torch.equal(memory, values):  # an expanded constant could not be written to
                memory.copy_(values)

    def put_back_attributes(self) -> None:
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)


@torch.no_grad()
def enliven(model: nn.Module, forward: Callable[[], Any]) -> None:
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
