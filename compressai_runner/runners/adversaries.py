"""Gives the adversarial task a discriminator and its optimiser, where a run names none."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from compressai_runner.config import defaults
from compressai_runner.config.components import TASKS
from compressai_runner.optim.stepping import held
from compressai_runner.runners.slots import by_name, slot_key
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.adversarial import DISCRIMINATOR


def is_adversarial(task: Any) -> bool:
    """Return whether a task's name or config is that of the built-in adversarial task."""
    name = slot_key(task, "type", task)
    return isinstance(name, str) and name.lower() == "adversarial" and TASKS.is_built_in(name)


def with_discriminator(given: Any) -> Any:
    """Return the models, with the built-in discriminator unless they have one."""
    models = by_name(given, "model")
    if not models or DISCRIMINATOR in models:
        return given
    if len(models) > 1:
        other = [name for name in models if name != "model"][-1]
        raise InputError(
            f"the adversarial task needs one. Give `{other}` this name, or else set this to "
            f"{defaults.DISCRIMINATOR['type']}.",
            f"models.{DISCRIMINATOR}",
        )
    return models | {DISCRIMINATOR: defaults.DISCRIMINATOR}


def with_its_optimizer(given: Any, models: Mapping[str, nn.Module]) -> Any:
    """Return the optimisers, with the default one for the discriminator unless one trains it."""
    own, optimizers = set(models[DISCRIMINATOR].parameters()), by_name(given, "net")
    for name, spec in optimizers.items():
        holds_it = isinstance(spec, Optimizer) and own.intersection(held([spec]))
        if holds_it or DISCRIMINATOR in (name, slot_key(spec, "model")):
            return given
    return optimizers | {DISCRIMINATOR: defaults.DISCRIMINATOR_OPTIMIZER}
