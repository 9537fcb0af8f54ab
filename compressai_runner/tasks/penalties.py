"""The terms that a paper's training loop adds to the loss, such as a regulariser of the weights."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from compressai_runner.support.errors import InputError, suggest

KEY = "task.penalties"
#: Every step minimises this one already, so its entry only sets its weight.
AUX = "aux_loss"
_USUAL_NAME = re.compile(r"[a-z]\w*_(loss|penalty|reg)|(get_)?(loss|penalty|regulari[sz]\w+)")


def penalty_terms(
    model: nn.Module, output: Mapping[str, Any], weights: Mapping[str, float]
) -> dict[str, Tensor]:
    """Return each term without its weight: an entry of the output, or else a method's result."""
    found = {}
    for name, weight in weights.items():
        if name == AUX or not weight:
            continue
        if name not in output and not callable(getattr(model, name, None)):
            fault = f"{type(model).__name__} has no such method, and returns no such entry."
            cure = suggest(name, [*likely_penalties(model), *output])
            raise InputError(f"{fault} {cure}", f"{KEY}.{name}")
        value = output[name] if name in output else getattr(model, name)()
        if not isinstance(value, Tensor):
            fault = f"it is a {type(value).__name__}, which has no gradient."
            raise InputError(f"{fault} Make it a tensor, or remove it.", f"{KEY}.{name}")
        found[name] = value.float().mean()
    return found


def likely_penalties(model: nn.Module) -> list[str]:
    """Name the model's methods that need no argument, and are called as penalties usually are."""
    found = []
    for name, method in inspect.getmembers(type(model), inspect.isfunction):
        if _USUAL_NAME.fullmatch(name) and name != AUX:
            named = [*inspect.signature(method).parameters.values()][1:]
            if all(each.default is not each.empty for each in named):
                found.append(name)
    return found
