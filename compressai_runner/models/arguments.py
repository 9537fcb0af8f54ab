"""The further arguments of a model's three methods, and the names of what `forward` returns."""

import inspect
from collections.abc import Mapping
from typing import Any

from compressai_runner.config import signatures
from compressai_runner.models import outputs
from compressai_runner.models.pixel_range import ColourSpace, Limits, PixelRange
from compressai_runner.models.video.interface import is_video_model, method_name, method_of
from compressai_runner.support.errors import InputError

#: The task's keys that hold arguments, each with the model's method that gets them.
METHODS = {
    "forward": "forward",
    "eval_forward": "forward",
    "compress": "compress",
    "decompress": "decompress",
}


def further_parameters(model: Any, method: str) -> dict[str, inspect.Parameter]:
    """Return a method's named parameters after its inputs, such as `x` and a video's `state`."""
    if not callable(function := method_of(model, method)):
        return {}
    named = signatures.parameters(function)[0]
    positional = [name for name, p in named.items() if p.kind is not p.KEYWORD_ONLY]
    inputs = positional[: 1 + (method == "decompress") + is_video_model(model)]
    return {name: p for name, p in named.items() if name not in inputs}


class Arguments:
    """Holds what a task's keys pass to a model, checked against the model's signatures.

    `eval_forward` is merged over `forward`, for all that is not training.
    """

    def __init__(self, model: Any, keys: Mapping[str, Any]) -> None:
        self._given = {
            key: signatures.convert(keys.get(key) or {}, dict[str, Any], f"task.{key}")
            for key in METHODS
        }
        self._checked = {key: _checked(model, key, given) for key, given in self._given.items()}
        limits = 1 if keys.get("pixel_range") is None else keys["pixel_range"]
        low, high = signatures.convert(limits, Limits, "task.pixel_range")
        colour = signatures.convert(keys.get("colour") or "rgb", ColourSpace, "task.colour")
        #: The range and the colours of the pictures that the methods take and return.
        self.pixel_range = PixelRange(low, high, colour)
        names = keys.get("outputs") or []
        kind = dict[str, str] if isinstance(names, Mapping) else list[str]
        self._names = signatures.convert(names, kind, outputs.KEY)
        outputs.check_names(self._names)

    def of(self, method: str, training: bool = False) -> dict[str, Any]:
        """Return the keyword arguments of one of the three methods."""
        held_out = method == "forward" and not training
        return self._checked[method] | (self._checked["eval_forward"] if held_out else {})

    def named(self, output: Any) -> Any:
        """Return what `forward` gave as a dict, under the names that `task.outputs` gives."""
        return outputs.as_dict(output, self._names or None)

    def task_keys(self) -> dict[str, Any]:
        """Return the keys of a task that codes with these arguments, without the empty ones."""
        keys = {**self._given, "forward": self._given["forward"] | self._given["eval_forward"]}
        keys["outputs"] = self._names
        keys = {key: given for key, given in keys.items() if given and key != "eval_forward"}
        return keys | self.pixel_range.task_keys()


def _checked(model: Any, key: str, given: dict[str, Any]) -> dict[str, Any]:
    if not given:
        return {}
    name = method_name(model, METHODS[key])
    if not callable(method := method_of(model, METHODS[key])):
        raise InputError(f"{type(model).__name__} has no {name}(). Remove it.", f"task.{key}")
    named, takes_any = signatures.parameters(method)
    if not takes_any:
        owner = f"{type(model).__name__}.{name}()"
        signatures.check_names(given, further_parameters(model, METHODS[key]), owner, f"task.{key}")
    return signatures.check_arguments(method, given, named, f"task.{key}")
