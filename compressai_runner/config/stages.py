"""The `stages` section: parts of one run, each with its own steps and overrides."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from compressai_runner.config import defaults
from compressai_runner.config.reading import Layer
from compressai_runner.config.schema import Settings, validate
from compressai_runner.support.errors import InputError, suggest

MAX_STAGES = 100
KEYS = (
    *("steps", "steps_per_epoch", "accumulate", "freeze", "log_every"),
    *("task", "runner", "models", "loaders", "optimizers", "schedulers", "callbacks", "engine"),
)


def total_steps(data: dict[str, Any]) -> int:
    """Check the `stages` section and return the sum of the stages' steps.

    Only the rules that are particular to stages are checked here. Each stage's overrides are
    checked later, as a config.
    """
    if len(data["stages"]) > MAX_STAGES:
        raise InputError(f"there are over {MAX_STAGES}. Use a schedule instead.", "stages")
    if len({name.lower() for name in data["stages"]}) < len(data["stages"]):
        raise InputError("two names differ only in case. Rename one.", "stages")
    for name, stage in data["stages"].items():
        key = f"stages.{name}"
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise InputError("name it with letters, digits, - and _.", key)
        for other in stage.keys() - KEYS:
            raise InputError(f"a stage cannot set it. {suggest(other, KEYS)}", f"{key}.{other}")
        stage["steps"] = validate(Settings, {"steps": stage.get("steps")}, key).steps
        if stage["steps"] is None:
            raise InputError("each stage needs its own. Add it.", f"{key}.steps")
    total = sum(stage["steps"] for stage in data["stages"].values())
    if data["epochs"] or data["steps"] not in (None, total):
        cure = "Set stages.NAME.steps, or stages=null."
        key = "epochs" if data["epochs"] else "steps"
        raise InputError(f"the stages' own steps make the run's length. {cure}", key)
    if data["load_from"]:
        raise InputError("each stage has optimisers of its own. Use init_from.", "load_from")
    return total


def check_models(stages: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a model that differs from the one whose weights it takes from the stage before.

    `stages` has each stage's complete settings.
    """
    models = {name: {"model": s["model"], **s.get("models", {})} for name, s in stages.items()}
    for (earlier, before), (stage, now) in itertools.pairwise(models.items()):
        for name in now:
            if before.get(name, now[name]) != now[name]:
                message = f"it goes on from the weights of stage {earlier}, so it must be the same."
                raise InputError(message, f"stages.{stage}.models.{name}")


def layers_of(data: dict[str, Any], origins: dict[str, str], name: str) -> list[Layer]:
    """Return the layers of a stage: the defaults, the run's settings, then the stage's own.

    A stage inherits no settings from the stages before it.
    """
    prefix = f"stages.{name}."
    own = {k.removeprefix(prefix): place for k, place in origins.items() if k.startswith(prefix)}
    shared = {key: value for key, value in data.items() if key != "stages"}
    return [Layer(defaults.CONFIG), Layer(shared, origins), Layer(data["stages"][name], own)]
