"""The options that say how a source is opened. A function takes them as `**keys: Unpack[...]`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compressai_runner.codecs.learned.opening.model_spec import ModelName
from compressai_runner.config.coding_keys import PaddingKeys
from compressai_runner.config.reading import read_override
from compressai_runner.config.signatures import unpacked_keys
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import checked_keys
from compressai_runner.support.errors import InputError, suggest

_PADDING = ("pad_multiple", *PaddingKeys.__annotations__)


class SourceKeys(PaddingKeys, total=False):
    """How a learned model is opened. A run's own padding comes before the defaults.

    Args:
        model: The architecture, for a checkpoint that does not record it or a file that needs your
            own code. It is a registered name, `module.Class`, `file.py:Class`, or a mapping of
            `type` and arguments.
        task: Keys to merge over the source's task, such as `{"compress": {"fast": True}}` or
            `{"type": "variable_rate", "rate_values": 4}`. A bundle keeps its own.
        weights_key: The key or prefix of the weights to take, if a checkpoint has several sets.
        weights_skip: Modules or globs to leave out of a checkpoint, if the model lacks them.
        run_code: Whether to run the source files in a bundle that was exported with its code.
        edited_code: Whether to take the model's code as it is now, although it was edited after the
            weights were trained. The label then says so, and so do a point's settings.
        pad_multiple: The multiple to which sides are padded for a model. By default, the run's own,
            or else 64 for images and 128 for video. A bundle or a custom task keeps its own.
        channels: The number of bands, for images that are not RGB. By default, the run's own.
        peak: The largest sample, such as 4095, or the range of signed or float samples, such as
            `[-2000, 3000]` or `[0.0, 1.0]`. By default, the run's own, or else 255.
    """

    model: ModelName
    task: str | Mapping[str, Any] | None
    weights_key: str | None
    weights_skip: Sequence[str] | None
    run_code: bool
    edited_code: bool
    pad_multiple: int | None
    channels: int | None
    peak: float | Sequence[float] | str | None


def refuse_unknown(function: Callable[..., Any], keys: Mapping[str, Any]) -> None:
    """Raise TypeError for a key that the function's `**keys` do not declare, as Python would."""
    known = [*inspect.signature(function).parameters][:-1]
    known += unpacked_keys(function).__annotations__
    for key in keys:
        if key not in known:
            raise TypeError(f"{function.__name__}() has no argument '{key}'. {suggest(key, known)}")


def opening_arguments(keys: SourceKeys) -> dict[str, Any]:
    """Check the keys, and return them as arguments for `open_source`, with one `task` for all."""
    given = {key: value for key, value in keys.items() if value is not None}
    task: Any = given.get("task", {})
    if isinstance(task, str):
        task = read_override(f"task={task}").data["task"]
        task = {"type": task} if isinstance(task, str) and task.isidentifier() else task
    if task is not None and not isinstance(task, Mapping):
        raise InputError("give a task's keys, as in '{forward: {noisy: false}}'.", "task")
    task = {**(task or {}), **{key: given[key] for key in _PADDING if key in given}}
    task |= checked_keys(channels=keys.get("channels"), peak=keys.get("peak"))
    Padding.from_keys(task)  # a misspelt one need not wait for a model
    others = {key: keys.get(key) for key in ("model", "weights_key", "weights_skip", "edited_code")}
    # Even without `run_code`, a run's own config may name code.
    return others | {"task": task, "run_code": keys.get("run_code") or None}
