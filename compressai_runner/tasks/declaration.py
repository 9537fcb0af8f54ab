"""Reads what a task declares before it can be built, since its loaders and models come first."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.config.components import TASKS
from compressai_runner.config.loading import Config, located
from compressai_runner.config.schema import as_spec
from compressai_runner.media.medium import Medium
from compressai_runner.tasks.task import Task
from compressai_runner.user_code.importing import import_listed, search_in


def class_of(spec: Any) -> type[Task]:
    """Return the class that a task's spec will build. For a function or a ready task, `Task`."""
    factory = getattr(spec, "func", spec)  # of a partial
    if isinstance(spec, str | Mapping):
        TASKS.prepare(spec, "task")  # so that a wrong key is reported under its own name
        factory = TASKS.resolve(as_spec(spec)["type"], "task.type")
    return factory if isinstance(factory, type) and issubclass(factory, Task) else Task


def medium_of_task(spec: Any) -> Medium:
    """Return the medium of a ready task, or of the one that a spec will build."""
    if isinstance(spec, Task):
        return spec.medium
    keys = spec.keywords if isinstance(spec, functools.partial) else spec
    return class_of(spec).medium_for(keys if isinstance(keys, Mapping) else {})


def medium_in(config: Config) -> Medium:
    """Return the medium of a config's task, whose code is imported for that."""
    search_in(Path.cwd(), config.file.parent)
    with located(config.origins):
        import_listed(config.data)
        return medium_of_task(config.data["task"])
