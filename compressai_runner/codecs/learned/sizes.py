"""Tries a model's `forward` on small images, to report its faults before the work starts."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from compressai_runner.codecs.learned import arithmetic
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.support.errors import InputError, describe, is_out_of_memory

_MULTIPLES = (16, 32, 64, 128, 256, 512)


@dataclass(frozen=True)
class Fault:
    """Something that a trial has found wrong with a model."""

    text: str
    #: Whether no image can be coded at all.
    fatal: bool = False
    cause: BaseException | None = None
    #: If the image's size was at fault: the smallest padding multiple at which the model works.
    multiple: int | None = None


def check_model(codec: LearnedCodec, source: str) -> None:
    """Raise InputError unless the model's `forward` works at the codec's padding multiple."""
    if not 1 <= codec.pad_multiple <= 1024:
        raise InputError(f"the pad multiple must be from 1 to 1024, not {codec.pad_multiple}.")
    if (found := misfit(codec, telling_side(codec.pad_multiple))) is None:
        return
    model = f"{type(codec.model).__name__} of {source}"
    if found.multiple is None:
        raise InputError(f"{model} does not work as an image model: {found.text}")
    raise InputError(
        f"{model} needs sides that are multiples of {found.multiple}, not of "
        f"{codec.pad_multiple}. Add --pad-multiple {found.multiple}."
    )


def telling_side(multiple: int) -> int:
    """Return a trial side that is an odd multiple, so that a model which needs twice it fails."""
    return multiple * (3 if multiple <= 64 else 1)


def misfit(codec: LearnedCodec, side: int) -> Fault | None:
    """Return why the model cannot take square images of this side, or None if it can."""
    if (failure := forward_failure(codec, side, side)) is None:
        return None
    for multiple in _MULTIPLES:
        other = telling_side(multiple)
        if (found := forward_failure(codec, other, other)) is None:
            return replace(failure, multiple=multiple)
        last = found
    return last  # at the roundest size, no fault of size hides the real one


def forward_failure(codec: LearnedCodec, height: int, width: int) -> Fault | None:
    """Run `forward` on noise of this size, and return what is wrong with that, if anything."""
    x = codec.trial_input(height, width)
    try:
        with arithmetic.exact(codec.device):
            output = codec.forward(x)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return Fault(explain(error, codec.model), cause=error)
    return Fault(fault) if (fault := _output_fault(output, x)) else None


def _output_fault(output: Any, x: Tensor) -> str | None:
    wanted = "forward must return a dict with 'x_hat' and 'likelihoods'"
    if not isinstance(output, Mapping):
        return f"{wanted}, not a {type(output).__name__}"
    if missing := [key for key in ("x_hat", "likelihoods") if key not in output]:
        return f"{wanted}. It returns {list(output)}, without '{missing[0]}'"
    if not isinstance(x_hat := output["x_hat"], Tensor):
        return f"its x_hat is a {type(x_hat).__name__}, not a tensor"
    if x_hat.shape != x.shape:
        return f"its x_hat has the shape {list(x_hat.shape)}, for an input of {list(x.shape)}"
    return None


def explain(error: BaseException, model: nn.Module) -> str:
    """Describe an error with its line and the innermost layer of the model that was running."""
    names, place = {id(module): name for name, module in model.named_modules() if name}, ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer, inputs = frame.f_locals.get("self"), frame.f_locals.get("args")
        if id(layer) in names and isinstance(inputs, tuple):
            shapes = ", ".join(str(list(x.shape)) for x in inputs if isinstance(x, Tensor))
            place = f" (in {names[id(layer)]}, a {type(layer).__name__} that was given {shapes})"
    return describe(error) + place
