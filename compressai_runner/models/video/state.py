"""Looks into a video model's state, to name the part of it that is at fault."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path


def leaves_of(state: Any) -> dict[str, Any]:
    """Return what a state holds, by names such as `state['feature']`."""
    return {f"state{keystr(path)}": leaf for path, leaf in tree_flatten_with_path(state)[0]}


def opaque_leaves(state: Any) -> dict[str, Any]:
    """Return the objects in a state, whose tensors could be neither found nor detached."""
    plain = Tensor | numbers.Number | str | None
    return {name: leaf for name, leaf in leaves_of(state).items() if not isinstance(leaf, plain)}


def differences(first: Any, second: Any) -> list[str]:
    """Name the leaves that only one of two states has, or in which they are not exactly equal."""
    ours, theirs = leaves_of(first), leaves_of(second)
    return [name for name in ours | theirs if not _is_same(ours.get(name), theirs.get(name))]


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first.double().nan_to_num(), second.double().nan_to_num())
    return type(first) is type(second) and first == second
