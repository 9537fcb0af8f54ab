"""Turns the options of `evaluate` and `export` into changes to a source's task."""

from collections.abc import Mapping, Sequence
from typing import Any

from compressai_runner.config.reading import read_override
from compressai_runner.media.padding import Padding
from compressai_runner.models.weights.architectures import Spec
from compressai_runner.support.errors import InputError

#: A task's name, or some of its keys, as a mapping or as the YAML of one.
TaskKeys = str | Spec | None


def opening_options(
    task: TaskKeys,
    weights_key: str | None,
    weights_skip: Sequence[str] | None,
    run_code: bool,
    **keys: Any,
) -> dict[str, Any]:
    """Turn the options that `evaluate` and `export` share into arguments for `load_codec`."""
    return {
        "task": _task_changes(task, keys),
        "weights_key": weights_key,
        "weights_skip": weights_skip,
        "run_code": run_code or None,  # even without it, a run's own config may name code
    }


def _task_changes(task: TaskKeys, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Join a command's `task` and its single keys into keys to merge over a source's task."""
    if isinstance(task, str):
        task = read_override(f"task={task}").data["task"]
        task = {"type": task} if isinstance(task, str) and task.isidentifier() else task
    if task is not None and not isinstance(task, Mapping):
        raise InputError("give a task's keys, as in '{forward: {noisy: false}}'.", "task")
    changes = {**(task or {}), **{key: each for key, each in keys.items() if each is not None}}
    Padding.from_keys(changes)  # a misspelt one need not wait for a model
    return changes
