"""Describes an exception that a model raises, in its author's terms."""

import contextlib
import traceback
from collections.abc import Iterator

from torch import Tensor, nn

from compressai_runner.models.video.interface import method_name
from compressai_runner.support.errors import InputError, RunError, describe, is_out_of_memory
from compressai_runner.user_code.compiled import compiled_cause


@contextlib.contextmanager
def calling(model: nn.Module, method: str) -> Iterator[None]:
    """Turn an exception from one of the model's methods into an InputError that gives its line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError | RunError) or is_out_of_memory(error):
            raise
        owner = f"{type(model).__name__}.{method_name(model, method)}()"
        raise InputError(f"{owner} fails: {explain(error, model)}") from error


def explain(error: BaseException, model: nn.Module) -> str:
    """Describe an error with its line and the innermost layer of the model that was running."""
    names, place = {id(module): name for name, module in model.named_modules() if name}, ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer, inputs = frame.f_locals.get("self"), frame.f_locals.get("args")
        if id(layer) in names and isinstance(inputs, tuple):
            shapes = ", ".join(str(list(x.shape)) for x in inputs if isinstance(x, Tensor))
            place = f" (in {names[id(layer)]}, a {type(layer).__name__} that was given {shapes})"
    return describe(error) + place + compiled_cause(error)
