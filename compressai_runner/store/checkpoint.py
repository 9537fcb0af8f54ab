"""Writes checkpoints atomically, and reads them with checksums and `weights_only=True`."""

import collections
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from compressai_runner.store.checkpoint_format import FORMAT_VERSION, Checkpoint, is_ours
from compressai_runner.store.plain_types import stand_ins
from compressai_runner.support.errors import InputError, WriteError, from_newer_release
from compressai_runner.support.files import atomic_writer, duplicate

#: Follows the name of each dict in the keys that `weights_in` gives. No layer's name has it.
IN_DICT = "\0"
# How deep in a file's dicts a state dict is looked for.
_MAX_DEPTH = 4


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


def write_checkpoint(path: Path, checkpoint: Checkpoint, keep_as: Path | None = None) -> None:
    """Write a checkpoint to `path` atomically, and keep the file it replaces as `keep_as`."""
    try:
        with atomic_writer(path) as file:
            torch.save(checkpoint, file)
            if keep_as and path.exists():
                duplicate(path, keep_as)
    except WriteError as error:
        left = " The checkpoint before is intact." if path.exists() else ""
        raise WriteError(f"{error}{left}") from error


def is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def read_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint onto the CPU. It may be this runner's, or any dict of tensors."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}. Check the path.")
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch does not check the sums that it writes
                if entry := archive.testzip():
                    raise ValueError(f"wrong checksum in {entry}")
        with stand_ins(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError as error:
        if refused := re.search(r"GLOBAL ([\w.]{1,200})", str(error)):
            raise DamagedCheckpoint(
                f"{path} holds more than tensors and plain data: a {refused[1]}, which could run "
                "code. If you trust the file, load it yourself and save its state dict alone."
            ) from None
        raise DamagedCheckpoint(
            f"{path} is damaged, holds more than tensors and numbers, or was saved with a "
            "pickle_protocol that torch cannot read safely. Get a whole copy, or save it anew."
        ) from None
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged ({type(error).__name__})") from None
    if not isinstance(checkpoint, dict):
        raise DamagedCheckpoint(f"{path} holds a {type(checkpoint).__name__}, not a checkpoint")
    if is_ours(checkpoint) and checkpoint["format_version"] > FORMAT_VERSION:
        raise InputError(from_newer_release(path))
    return checkpoint


def weights_in(checkpoint: Checkpoint, source: Path | None) -> dict[str, dict[str, Tensor]]:
    """Return a checkpoint's state dicts, by model name.

    A file from other code gives one dict of all that may be weights, in which each key
    starts with the names of the dicts around it. `models/weights/choosing.py` finds a model's
    among them.
    """
    if is_ours(checkpoint):
        return checkpoint["models"]
    if not (weights := dict(_tensors_in(checkpoint, "", set()))):
        raise InputError(f"{source} holds no state dict; its keys are {list(checkpoint)[:8]}.")
    return {"model": weights}


def _tensors_in(content: dict[Any, Any], path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested dicts, but not an optimiser's, or lone ones such as a loss."""
    if id(content) in seen or "param_groups" in content or path.count(IN_DICT) > _MAX_DEPTH:
        return
    seen.add(id(content))
    tensors = {k: v for k, v in content.items() if isinstance(k, str) and isinstance(v, Tensor)}
    if len(tensors) == len(content) or any("." in key for key in tensors):
        yield from ((path + key, value) for key, value in tensors.items())
    for key, value in content.items():
        if isinstance(value, dict):
            yield from _tensors_in(value, f"{path}{key}{IN_DICT}", seen)
        elif key == "shadow_params" and isinstance(value, list):  # torch-ema's have no names
            yield from _tensors_in({str(n): v for n, v in enumerate(value)}, path, set())
