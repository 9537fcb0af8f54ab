"""Tries a model's `forward` on small images, to find the sizes that it takes, and its faults."""

import bisect
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.media.images.refusals import cure
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import RGB8
from compressai_runner.models.arguments import further_parameters
from compressai_runner.models.channels import channels_in
from compressai_runner.models.faults import explain
from compressai_runner.models.outputs import KEY, guessed_names, lacks
from compressai_runner.models.video.interface import method_name
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError, is_out_of_memory

_MULTIPLES = (16, 32, 64, 128, 256, 512)
# A model that fails on small images is tried on sides from these up.
_LARGER_SIDES = (256, 512)


@dataclass(frozen=True)
class Fault:
    """Something that a trial has found wrong with a model."""

    text: str
    #: Whether no image can be coded at all.
    fatal: bool = False
    cause: BaseException | None = None
    #: If the image's size was at fault: the least padding with which the model works.
    padding: Padding | None = None
    #: The side of the square image on which it was found, if it was found on one.
    side: int | None = None


def check_model(codec: LearnedCodec, source: str) -> None:
    """Give the codec the least size that its model takes. Raise InputError if `forward` fails."""
    given, model = codec.padding, f"{type(codec.model).__name__} of {source}"
    if given.multiple > 1024:
        raise InputError(f"the pad multiple must be from 1 to 1024, not {given.multiple}.")
    if name := unset_argument(codec):
        kind = "type: variable_rate, " if codec.codes_in_one_call else ""
        raise InputError(
            f"the {method_name(codec.model, 'forward')}() of {model} needs `{name}`. If that "
            f"chooses the rate, add --task '{{{kind}rate_values: [...]}}'. Else add --task "
            f"'{{forward: {{{name}: VALUE}}}}'."
        )
    if isinstance(found := fit_padding(codec), Padding):
        codec.padding = found
        if found != given:
            say(least_size_found(codec.model, found))
    elif found.padding is None:
        raise InputError(f"{model} {does_not_work(codec, found)}")
    else:
        flags = [f"--{k.replace('_', '-')} {v}" for k, v in keys_to_set(given, found).items()]
        needed = sides_of(found.padding)
        raise InputError(f"{model} needs sides that are {needed}. Add {' '.join(flags)}.")


def does_not_work(codec: LearnedCodec, fault: Fault) -> str:
    """Word a fault that no padding avoids."""
    if codec.codes_in_one_call:
        return f"does not work as an image model: {fault.text}"
    text = f"does not work as a video model: {fault.text}"
    if getattr(codec, "intra", None) or isinstance(fault.cause, InputError | None):
        return text
    return f"{text}\nIf it codes only inter frames, name an image codec in task.intra."


def unset_argument(codec: LearnedCodec) -> str | None:
    """Return the name of an argument that the model's `forward` requires and does not get."""
    given, named = codec.arguments_of("forward"), further_parameters(codec.model, "forward")
    return next((n for n, p in named.items() if p.default is p.empty and n not in given), None)


def sides_of(padding: Padding) -> str:
    """Describe the padded sides, as in `multiples of 128, from 256 up`."""
    least = f", from {padding.least} up" if padding.least else ""
    return f"multiples of {padding.multiple}{least}"


def least_size_found(model: Any, padding: Padding) -> str:
    """Return the line that reports a least size which the trials have found."""
    name, least = type(model).__name__, padding.least
    return f"padding: {name} fails on sides under {least}, so shorter ones are padded to that"


def keys_to_set(given: Padding, fault: Fault) -> dict[str, int]:
    """Return the `pad_` keys that turn the given padding into the one that the fault calls for."""
    needed = fault.padding or given
    keys = {"pad_multiple": needed.multiple} if needed.multiple != given.multiple else {}
    too_small = given.least and needed.least and given.least < needed.least
    return keys | ({"pad_min": needed.least or 0} if too_small or not keys else {})


def fit_padding(codec: LearnedCodec) -> Padding | Fault:
    """Return the codec's padding with any least size that the model needs, or why it fails."""
    found = with_least(codec, codec.padding)
    return found if isinstance(found, Padding) else _diagnosed(codec, found)


def misfit(codec: LearnedCodec, side: int) -> Fault | None:
    """Return why the model cannot take square images of this side, or None if it can."""
    failure = _square(codec, side)
    return failure and _diagnosed(codec, failure)


def with_least(codec: LearnedCodec, padding: Padding) -> Padding | Fault:
    """Try the model at this padding. Unless that has a least size, find out whether it needs one.

    The first trial is at an odd multiple, so that a model which needs twice the multiple fails.
    """
    step, shortest = padding.multiple, padding.length(1)
    floors = [max(shortest, 3 * step if step <= 64 else step)]
    if not padding.least:
        floors += [side for side in _LARGER_SIDES if side > floors[0]]
    faults, square = [], functools.cache(functools.partial(_square, codec))
    for side in dict.fromkeys(step * (padding.length(floor) // step | 1) for floor in floors):
        if (fault := square(side)) is None:
            break
        faults.append(fault)
    else:
        return faults[0]
    if side == shortest or (fault := square(shortest)) is None:
        return padding
    if padding.least:
        return fault
    # One step down from an odd multiple is an even one, which more models take. So both are tried.
    sides = range(shortest + step, side + 1, step)

    def takes(least: int) -> bool:
        return not (square(least) or square(min(least + step, side)))

    return replace(padding, least=sides[bisect.bisect_left(sides, True, key=takes)])


def _diagnosed(codec: LearnedCodec, failure: Fault) -> Fault:
    """Add to a failure the padding that avoids it, or return the fault that no padding avoids."""
    if _square(codec, 256) and (fault := _square(codec, 512)):
        return fault  # at the roundest size, no fault of size hides the real one
    fitted = (with_least(codec, Padding(multiple)) for multiple in _MULTIPLES)
    return replace(failure, padding=next((p for p in fitted if isinstance(p, Padding)), None))


def _square(codec: LearnedCodec, side: int) -> Fault | None:
    fault = forward_failure(codec, side, side)
    return fault and replace(fault, side=side)


def forward_failure(codec: LearnedCodec, height: int, width: int) -> Fault | None:
    """Run `forward` on noise of this size, and return what is wrong with that, if anything."""
    x = codec.trial_input(height, width)
    try:
        with codec.exact():
            output = codec.forward(x)
    except Exception as error:
        if is_out_of_memory(error) or (isinstance(error, InputError) and error.key == KEY):
            raise
        text = str(error) if isinstance(error, InputError) else explain(error, codec.model)
        return Fault(text + _tensor_hint(codec, error) + _channels_hint(codec, x), cause=error)
    return Fault(fault) if (fault := _output_fault(output, x, codec.codes_in_one_call)) else None


def _tensor_hint(codec: LearnedCodec, error: Exception) -> str:
    control: Any = getattr(codec, "control", None)
    if getattr(control, "as_tensor", True) or not isinstance(error, TypeError | AttributeError):
        return ""
    return f"\nIf it takes `{control.name}` in a tensor, set its task's rate_tensor to true."


def _channels_hint(codec: LearnedCodec, x: Tensor) -> str:
    """Name the key to set if no convolution of the model takes the image's channels."""
    taken = [layer.in_channels for layer in codec.model.modules() if isinstance(layer, nn.Conv2d)]
    wanted = channels_in(codec.model.state_dict()) or next(iter(taken), x.shape[1])
    is_unshuffled = wanted % (16 * x.shape[1]) == 0  # as DCVC's blocks of 8x8 pixels are
    if wanted == x.shape[1] or x.shape[1] in taken or is_unshuffled or not codec.codes_in_one_call:
        return ""
    advice = cure(wanted)
    if codec.medium.samples != RGB8:
        advice = "Build and train it for those. CompressAI's are built so if a config names them"
    return f"\nIts first layer takes {wanted}, and the images have {x.shape[1]} channels. {advice}."


def _output_fault(output: Any, x: Tensor, can_rename: bool) -> str | None:
    wanted = "forward must return a dict with 'x_hat' and 'likelihoods'"
    if isinstance(output, tuple | list):
        names = f"[{','.join(guessed_names(output, x))}]"
        return (
            f"forward returns a {type(output).__name__}. Name its parts, among them x_hat and "
            f"likelihoods or bpp, as in '{KEY}={names}' or --task '{{outputs: {names}}}'"
        )
    if not isinstance(output, Mapping):
        return f"{wanted}, not a {type(output).__name__}"
    # A `bpp` that is a plain number has no gradient to train the rate with.
    usable = [key for key in output if key != "bpp" or isinstance(output[key], Tensor)]
    if (missing := lacks(usable)) and "loss" not in output:
        found = f"{wanted}. It returns {list(output)}, without '{missing}'."
        cure = f"If it has another name, set {KEY} to {{THAT_NAME: {missing}}}"
        return f"{found} {cure}" if can_rename else found
    if not isinstance(x_hat := output.get("x_hat", x), Tensor):
        return f"its x_hat is a {type(x_hat).__name__}, not a tensor"
    if x_hat.shape != x.shape:
        return f"its x_hat has the shape {list(x_hat.shape)}, for an input of {list(x.shape)}"
    return None
