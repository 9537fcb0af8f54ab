"""Reads, watches and sets what a model's modules hold beside their parameters, by dotted name."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

#: Stands for an attribute that a module does not have.
ABSENT = object()
_TORCHS_OWN = {*vars(nn.Module())}


def attributes(model: nn.Module) -> dict[str, Any]:
    """Return the plain attributes and the buffers of all the model's modules."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        # `named_buffers` would leave out those that are None.
        for name, value in (vars(module) | module._buffers).items()  # noqa: SLF001
        if name not in _TORCHS_OWN
    }


def watching(model: nn.Module) -> Callable[[], list[str]]:
    """Return a function that names the attributes which have been set or added to since now."""
    before = {name: tree_leaves(value) for name, value in attributes(model).items()}

    def is_same(name: str, now: list[Any]) -> bool:
        then = before.get(name, [ABSENT])
        return len(now) == len(then) and all(map(operator.is_, now, then))

    return lambda: [
        n for n, value in attributes(model).items() if not is_same(n, tree_leaves(value))
    ]


def assign(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Set these attributes, and remove those that are `ABSENT`."""
    for dotted, value in values.items():
        path, _, name = dotted.rpartition(".")
        if value is ABSENT:
            vars(model.get_submodule(path)).pop(name, None)
        else:
            setattr(model.get_submodule(path), name, value)
