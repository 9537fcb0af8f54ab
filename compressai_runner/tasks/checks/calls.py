"""Tries a model as its task will call it, and words what is wrong in terms of the task's keys."""

from collections.abc import Collection, Mapping
from contextlib import closing
from typing import Any, NoReturn

from torch import nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.trials import sizes
from compressai_runner.media.padding import Padding
from compressai_runner.models.arguments import further_parameters
from compressai_runner.models.faults import explain
from compressai_runner.models.outputs import lacks
from compressai_runner.models.video.interface import method_of
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.checks.subject import Subject


def checked_padding(codec: LearnedCodec, remarks: list[str], is_needed_now: bool = True) -> Padding:
    """Return the codec's padding with any least size that the model needs, and remark on that.

    Unless it `is_needed_now`, a model that no padding suits may still train on its crops.
    """
    if isinstance(found := sizes.fit_padding(codec), Padding):
        if found != codec.padding:
            remarks.append(sizes.least_size_found(codec.model, found))
        return found
    if found.padding is None:
        if not is_needed_now:
            return codec.padding
        _refuse(codec, found)
    (key, value), *others = sizes.keys_to_set(codec.padding, found).items()
    cure = f"Set it to {value}" + "".join(f", and task.{k} to {v}" for k, v in others)
    message = f"{type(codec.model).__name__} needs sides that are {sizes.sides_of(found.padding)}."
    raise InputError(f"{message} {cure}.{_cause(found)}", f"task.{key}")


def check_crop(codec: LearnedCodec, side: int, key: str) -> None:
    """Raise InputError unless the model takes crops of this side."""
    if (found := sizes.misfit(codec, side)) is None:
        return
    if (padding := found.padding) is None:
        _refuse(codec, found)
    least = f" from {padding.least} up" if padding.least else ""
    cure = f"Use a multiple of {padding.multiple}{least}, such as {padding.length(side + 1)}."
    message = f"{type(codec.model).__name__} cannot take {side}x{side}. {cure}"
    raise InputError(message + _cause(found), key)


def metric_names(subject: Subject, side: int, remarks: list[str]) -> list[str]:
    """Try the loss on noise, and return the names of its metrics."""
    keys: set[str] = set()  # of the model's output

    def note_keys(model: nn.Module, inputs: Any, output: Any) -> None:
        keys.update(output if isinstance(output := subject.task.named(output), Mapping) else ())

    name = type(subject.model).__name__
    try:
        with subject.model.register_forward_hook(note_keys), closing(subject.other_ways()) as ways:
            next(ways, None)
            metrics = subject.task.loss(subject.noise(side))
    except InputError:
        raise
    except Exception as error:
        if "loss" in keys and (missing := lacks(keys)) and not subject.has_own_loss:
            message = f"{name} returns a 'loss', and no '{missing}'. To train on that loss, set"
            raise InputError(f"{message} this to true.", "task.own_loss") from None
        message = f"the loss cannot be computed: {explain(error, subject.model)}"
        raise InputError(message, "task") from error
    if "loss" not in metrics and subject.has_own_loss:
        raise InputError(f"{name} returns {sorted(keys)}, and no 'loss'.", "task.own_loss")
    if "loss" not in metrics:
        raise InputError(f"it returns {list(metrics)}, without the key 'loss'.", "task.loss")
    if "loss" in keys and not subject.has_own_loss and subject.model.training:
        cure = "task.own_loss=true trains on it"
        remarks.append(f"loss: {name} returns a 'loss' that is not minimised. {cure}")
    return list(metrics)


def defaults_kept(model: Any, given: Collection[str]) -> list[str]:
    """Return a line on the arguments of a user's `forward` that training leaves at their defaults.

    A paper's training loop often passes other values, and nothing else would show that.
    """
    named = further_parameters(model, "forward")
    kept = [f"{n}={p.default!r}" for n, p in named.items() if n not in given]
    if not kept or getattr(method_of(model, "forward"), "__module__", "").startswith("compressai."):
        return []
    return [
        f"forward: {type(model).__name__} trains with the default {', '.join(kept)}. "
        "If its authors train with other values, set those under task.forward"
    ]


def _refuse(codec: LearnedCodec, fault: sizes.Fault) -> NoReturn:
    model = type(codec.model).__name__
    if name := sizes.unset_argument(codec):
        raise InputError(
            f"{model}.forward() needs `{name}`. Add task.forward.{name}, or, to train it at "
            "several rates, set task.type=variable_rate.",
            "task.forward",
        )
    raise InputError(f"{model} {sizes.does_not_work(codec, fault)}", "model") from fault.cause


def _cause(fault: sizes.Fault) -> str:
    return f"\nAt {fault.side}x{fault.side}: {fault.text}"
