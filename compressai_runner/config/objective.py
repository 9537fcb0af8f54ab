"""The task's keys that say what is minimised, which pass to a task of another type."""

from collections.abc import Collection, Mapping
from typing import Any

from compressai_runner.config.distortion import USUAL_LAMBDAS
from compressai_runner.support.errors import InputError

KEYS = ("lmbda", "lmbdas", "distortion", "loss", "own_loss", "penalties", "target_bpp")
#: The task's key that lists those of them which it has from another task, and may not take. For a
#: user's task, that is not known until its code has been imported.
INHERITED = "inherited_keys"


def check_inherited(task: Mapping[str, Any], taken: Collection[str]) -> None:
    """Raise `InputError` if the objective would change, since the task does not take a key."""
    for key in task.get(INHERITED, ()):
        if key not in taken and not _is_dispensable(key, task, taken):
            raise InputError(
                f"the task {task['type']} does not take it, and would minimise something else "
                "without it. If you want that, set it to null.",
                f"task.{key}",
            )


def without_inherited(task: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """Return the task without the inherited keys that it does not take."""
    dropped = [INHERITED, *(key for key in task.get(INHERITED, ()) if key not in taken)]
    return {key: value for key, value in task.items() if key not in dropped}


def _is_dispensable(key: str, task: Mapping[str, Any], taken: Collection[str]) -> bool:
    if not task.get(key) or (key, task[key]) == ("distortion", "mse"):
        return True
    if key == "lmbdas":
        return "lmbda" in task
    if key == "lmbda" and "lmbdas" in taken and not task.get("lmbdas"):
        is_number = isinstance(task[key], int | float)
        # The default levels span the usual lambdas, so they include such a rate.
        return is_number and any(low <= task[key] <= high for low, high in USUAL_LAMBDAS.values())
    return key == "lmbda"  # a task that takes none has lambdas or a loss of its own
