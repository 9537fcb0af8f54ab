"""The task's keys that go with a set of weights, and apply wherever a task or a flag sets none.

A model holds them as an attribute, so that they reach any task that is built on it, also a user's
whose constructor has no such arguments. Weights without them are padded as by `eval_model`.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from compressai_runner.store.checkpoint import Checkpoint, is_ours


def own_keys(model: nn.Module) -> dict[str, Any]:
    """Return the keys that go with the model's weights."""
    return getattr(model, "_own_task_keys", {})


def set_own_keys(model: nn.Module, keys: Mapping[str, Any]) -> None:
    """Note the keys that go with the weights that the model now has."""
    vars(model)["_own_task_keys"] = dict(keys)


def keys_in(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys that a checkpoint's weights were scored with, if it records them."""
    return checkpoint.get("task_keys", {}) if is_ours(checkpoint) else {}
