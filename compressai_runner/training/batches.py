"""Works on batches of any structure: tensors, arrays, and tuples, lists or dicts of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _map(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _map(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple) and not _is_column(batch):
        items = [_map(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return function(batch)


def _is_column(items: Any) -> bool:
    """Return whether a list holds one string or number for each sample, such as file names."""
    return all(isinstance(item, str | bytes | int | float) for item in items)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch's tensors to the device, and turn its numeric arrays into tensors there."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            # NumPy's default is float64, which a float32 model would refuse.
            dtype = torch.get_default_dtype() if leaf.dtype == np.float64 else None
            leaf = torch.as_tensor(leaf.copy(), dtype=dtype)
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        return leaf

    return _map(move, batch)


def cloned(batch: Any) -> Any:
    """Return a batch with copies of its tensors."""
    return _map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, batch)


def batch_size(batch: Any) -> int:
    """Return the length of the batch's first tensor or array, else of its first list, else 1."""
    leaves: list[Any] = []
    _map(leaves.append, batch)
    arrays = (len(leaf) for leaf in leaves if getattr(leaf, "ndim", 0))
    lists = (len(leaf) for leaf in leaves if isinstance(leaf, list | tuple))
    return next(arrays, None) or next(lists, 1)


def take(batch: Any, samples: slice) -> Any:
    """Return a slice of a batch's samples. Values that are not per sample stay whole."""
    size = batch_size(batch)

    def cut(leaf: Any) -> Any:
        per_sample = getattr(leaf, "ndim", 0) or isinstance(leaf, list | tuple)
        return leaf[samples] if per_sample and len(leaf) == size else leaf

    return _map(cut, batch)
