"""Turns a task's keys, and the options that change them, into a built-in task's codec."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.rate_control import rate_control
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.config.reading import read_override
from compressai_runner.media.kinds import medium_of_task
from compressai_runner.media.padding import Padding
from compressai_runner.models.arguments import Arguments
from compressai_runner.models.weights.architectures import Spec
from compressai_runner.models.weights.own_keys import own_keys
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


def built_in_codec(task: Spec, network: nn.Module, trained_so: bool = True) -> LearnedCodec:
    """Build a built-in task's codec without building the task, whose `loss` may name code.

    Unless the model was `trained_so`, the task's default lambdas say nothing about it.
    """
    task = {**own_keys(network), **task}
    medium = medium_of_task(task)
    padding = Padding.from_keys({"pad_multiple": medium.pad_multiple, **task})
    if task["type"] == "video":
        return LearnedVideoCodec(network, padding, medium)
    arguments = Arguments(network, task)
    if task["type"] == "variable_rate":
        control = rate_control(network, task, trained_so)
        return VariableRateCodec(network, padding, task.get("levels"), arguments, control, medium)
    return LearnedCodec(network, padding, medium, arguments)
