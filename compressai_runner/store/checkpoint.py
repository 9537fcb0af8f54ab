"""Writes checkpoints atomically, and reads them with checksums and `weights_only=True`."""

import argparse
import collections
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from compressai_runner.support.errors import InputError, RunError, from_newer_release
from compressai_runner.support.files import atomic_writer, duplicate

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]

# Training scripts often save these beside their weights, and loading them runs no code: a loss as a
# numpy scalar (under numpy 1's and numpy 2's name), and parsed arguments.
_SAFE_GLOBALS: list[Any] = [
    *((np.float64().__reduce__()[0], f"numpy.{m}.multiarray.scalar") for m in ("core", "_core")),
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64", "bool")),
    *(np.dtype, argparse.Namespace),
]


class DamagedCheckpoint(InputError):
    """A checkpoint file is corrupt, or holds something other than a dict of plain data."""


def storable(value: Any, key: str) -> Any:
    """Return a CPU copy of `value`, in the types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        items = {storable(k, key): storable(v, f"{key}.{k}") for k, v in value.items()}
        return collections.Counter(items) if isinstance(value, collections.Counter) else items
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(storable(item, key) for item in value)
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device):
        return value
    raise InputError(
        f"{key} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Keep to tensors, numbers, text, and lists or dicts of them."
    )


def write_checkpoint(path: Path, checkpoint: Checkpoint, keep_as: Path) -> None:
    """Write a checkpoint to `path` atomically, and keep the file it replaces as `keep_as`."""
    try:
        with atomic_writer(path) as file:
            torch.save(checkpoint, file)
            if path.exists():
                duplicate(path, keep_as)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError about its zip writer.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(
            f"cannot write {path}: {cause}. The checkpoint before is intact: "
            "make room, and run the same command again."
        ) from error


def read_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint onto the CPU. It may be this runner's, or any dict of tensors."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}. Check the path.")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch does not check the sums that it writes
                if entry := archive.testzip():
                    raise ValueError(f"wrong checksum in {entry}")
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise DamagedCheckpoint(
            f"{path} is damaged, or holds more than tensors and numbers"
        ) from None
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged ({type(error).__name__})") from None
    if not isinstance(checkpoint, dict):
        raise DamagedCheckpoint(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint")
    if is_ours(checkpoint) and checkpoint["format_version"] > FORMAT_VERSION:
        raise InputError(from_newer_release(path))
    return checkpoint


def is_ours(checkpoint: Checkpoint) -> bool:
    """Return whether this runner wrote the checkpoint."""
    return "format_version" in checkpoint and "models" in checkpoint


def weights_in(checkpoint: Checkpoint, source: Path | None) -> dict[str, dict[str, Tensor]]:
    """Return a checkpoint's state dicts, by model name.

    It also accepts a bare state dict, and the keys that CompressAI's script and Catalyst use.
    """
    if is_ours(checkpoint):
        return checkpoint["models"]
    keys = ("state_dict", "model_state_dict", "model")
    weights = next((checkpoint[k] for k in keys if isinstance(checkpoint.get(k), dict)), checkpoint)
    if not weights or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{source} holds no state dict; its keys are {list(checkpoint)[:8]}.")
    return {"model": weights}
