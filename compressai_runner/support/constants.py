"""Keeps the constant tensors of a training step on their device, since an upload stalls it."""

from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")
_KEPT: dict[tuple[Any, ...], Any] = {}


def kept(make: Callable[..., _T], *arguments: Any) -> _T:
    """Call `make` once for these arguments. torch's compiler would ignore `functools.cache`."""
    key = make.__name__, *arguments
    if key not in _KEPT:
        _KEPT[key] = make(*arguments)
    return _KEPT[key]
