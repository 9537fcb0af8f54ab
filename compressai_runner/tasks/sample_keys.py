"""Finds a task's sample format before the task is built, since its loaders and model come first."""

import inspect
from collections.abc import Mapping
from typing import Any

from compressai_runner.config.components import TASKS
from compressai_runner.media.samples import RGB8, SampleFormat


def samples_of(task: Any) -> SampleFormat:
    """Return the format that a task's `channels` and `peak` describe, or a ready task's own.

    A task of the user's may have a `channels` with another meaning. So the keys count only where
    one constructor takes both.
    """
    if isinstance(task, Mapping):
        keys, name = task, task.get("type")
        if not (keys.keys() & {"channels", "peak"} and isinstance(name, str)):
            return RGB8
        factory = TASKS._resolve(name, "task.type")
    elif hasattr(task, "keywords"):  # a partial
        keys, factory = task.keywords, task.func
    else:
        return task.medium.samples if hasattr(task, "medium") else RGB8
    for each in getattr(factory, "__mro__", [factory])[:-1] or [factory]:
        if named := inspect.signature(each).parameters.keys() & {"channels", "peak"}:
            return SampleFormat.from_keys(keys) if len(named) == 2 else RGB8
    return RGB8
