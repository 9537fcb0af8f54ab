"""Finds a task's sample format before the task is built, since its loaders and model come first."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.config.components import TASKS
from compressai_runner.config.loading import Config, located
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.user_code.importing import import_listed, search_in


def samples_in(config: Config) -> SampleFormat:
    """Return the format of a config's task. Its code is imported only if it has the two keys."""
    task = config.data["task"]
    with located(config.origins):
        if task.keys() & {"channels", "peak"}:
            search_in(Path.cwd(), config.file.parent)
            import_listed(config.data)
        return samples_of(task)


def samples_of(task: Any) -> SampleFormat:
    """Return the format that a task's `channels` and `peak` describe, or a ready task's own.

    A task of the user's may have a `channels` with another meaning. So the keys count only where
    one constructor takes both.
    """
    if isinstance(task, Mapping):
        keys, name = task, task.get("type", "image")  # whose absence the task's builder will name
        if not (keys.keys() & {"channels", "peak"} and isinstance(name, str)):
            return RGB8
        factory = TASKS.resolve(name, "task.type")
    elif hasattr(task, "keywords"):  # a partial
        keys, factory = task.keywords, task.func
    else:
        return task.medium.samples if hasattr(task, "medium") else RGB8
    for each in getattr(factory, "__mro__", [factory])[:-1] or [factory]:
        if named := inspect.signature(each).parameters.keys() & {"channels", "peak"}:
            return SampleFormat.from_keys(keys) if len(named) == 2 else RGB8
    return RGB8
