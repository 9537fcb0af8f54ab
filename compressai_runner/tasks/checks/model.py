"""Tries a model's backward pass, `compress` and `decompress`, and explains faults to its author.

It stops a run only for what would crash it later. docs/train/models.md describes it.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.round_trip import coding_faults
from compressai_runner.data.streams.stream import Stream
from compressai_runner.models.entropy import is_quantile
from compressai_runner.models.faults import explain
from compressai_runner.models.reentrant import gradients_of
from compressai_runner.models.restoring import rescale_activations, restored
from compressai_runner.models.speed.fast import fast_forms
from compressai_runner.models.video.interface import method_name
from compressai_runner.models.weights.architectures import is_stock
from compressai_runner.models.weights.state_dicts import grouped
from compressai_runner.support import rng
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, is_out_of_memory, is_users_file
from compressai_runner.support.patching import patched
from compressai_runner.tasks.checks.plan import Plan
from compressai_runner.tasks.checks.subject import Subject
from compressai_runner.tasks.penalties import AUX, KEY, likely_penalties

_MAX_LEVELS = 8


def model_faults(subject: Subject, plan: Plan) -> list[str]:
    """Check a user's model, and return warnings for its author. Fatal faults raise `InputError`."""
    model, task = subject.model, subject.task
    if is_stock(model):
        return []
    crops = (min(each.cropper.size) for each in plan.loaders.values() if isinstance(each, Stream))
    side = min(crops, default=subject.padding.length(192))
    fast = [model] if plan.fast_layers else []
    trials: dict[str, Callable[[], list[str]]] = {}
    if plan.trains_on_loss:
        trials["gradients"] = lambda: _gradient_faults(subject, side, fast)
        trials["penalties"] = lambda: _penalties_left_out(subject, side) + _wide_aux_loss(subject)
        trials["quantiser"] = lambda: _cut_gradient(subject, side, fast)
    trials["coding"] = lambda: _coding_faults(subject, plan.coding_loader)
    owners = [task, *(value for value in vars(task).values() if isinstance(value, nn.Module))]
    found = []
    for part, trial in trials.items():
        try:
            with rng.preserved(subject.device), rng.seeded("checkup"), restored(owners):
                found += trial()
        except InputError:
            raise
        except Exception as error:  # training may need less memory, or give it other batches
            found.append(f"its {part} could not be checked: {explain(error, model)}")
    return [f"{type(model).__name__}: {text}" for text in found]


def _gradient_faults(subject: Subject, side: int, fast: list[nn.Module]) -> list[str]:
    model = subject.model.train()
    # The loss is not meant to reach the quantiles, or the gains of CompressAI's `*-vbr` models.
    named = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not is_quantile(name) and name != "Gain"
    }
    if not named:
        return []
    with fast_forms(fast):
        loss = subject.loss(side)
        try:
            gradients = gradients_of(loss, list(named.values()), model)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            gradients = ()
    if not gradients:  # training, too, would try again without the fast layers
        if failure := _backward_failure(subject, side, named.values(), nan=False):
            message = f"the backward pass of {type(model).__name__} fails: {failure}"
            raise InputError("\n".join([message, *subject.task.check_remarks()]), "model")
        return []
    found = []
    unused = [name for name, g in zip(named, gradients, strict=True) if g is None]
    if unused := unused and _unused_at_all_levels(subject, side, {n: named[n] for n in unused}):
        found.append(
            f"the loss gives no gradient to {listed(grouped(unused, named))}, which will not "
            "train. If that is meant, name them in `freeze`."
        )
    if not loss.isfinite():
        found.append(f"its loss is {loss.item()} on a trial image. Such steps are skipped.")
    elif not all(g is None or g.is_sparse or g.isfinite().all() for g in gradients):
        with fast_forms(fast):
            cause = (
                _backward_failure(subject, side, named.values(), nan=True) or "they are infinite"
            )
        found.append(f"its gradients are not finite, and such steps are skipped: {cause}")
    return found


def _unused_at_all_levels(subject: Subject, side: int, unused: dict[str, Any]) -> list[str]:
    """Return those of these parameters that no level uses, or none if there are many levels."""
    with contextlib.closing(subject.other_ways()) as ways:
        for number, _ in enumerate(ways):
            if not unused or number == _MAX_LEVELS:
                return []
            loss = subject.loss(side)
            found = zip(
                unused, gradients_of(loss, list(unused.values()), subject.model), strict=True
            )
            unused = {name: unused[name] for name, gradient in found if gradient is None}
    return list(unused)


def _backward_failure(
    subject: Subject, side: int, parameters: Collection[Tensor], nan: bool
) -> str | None:
    """Return why the backward pass fails, if it does, with the line that anomaly mode blames."""
    with warnings.catch_warnings(record=True) as said, torch.autograd.detect_anomaly(nan):
        warnings.simplefilter("always")
        loss = subject.loss(side)
        try:
            gradients_of(loss, list(parameters), subject.model)
        except RuntimeError as error:
            text = str(error).partition(" Hint:")[0].strip()
            stack = str(said[-1].message).rpartition(f'"{__file__}"')[2]
            own = [
                f"{file}:{line}"
                for file, line in re.findall(r'File "(.+)", line (\d+)', stack)
                if is_users_file(file)
            ]
            return f"{text} The operation is at {own[-1]}." if own else text
    return None


def _penalties_left_out(subject: Subject, side: int) -> list[str]:
    """Return a warning for each method that looks like a penalty, and that a step does not call."""
    model = subject.model.train()
    uncalled = {name for name in likely_penalties(model) if name not in subject.penalties}

    def note(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        uncalled.discard(name)
        return method(*args, **kwargs)

    with contextlib.ExitStack() as undo:
        for name in uncalled:
            noting = functools.partial(note, name, getattr(model, name))
            undo.enter_context(patched(model, name, noting))
        if uncalled:
            subject.loss(side)
    return [
        f"nothing calls its {name}(). If its authors' training loop adds that to the loss, give "
        f"their weight as {KEY}.{name}, and otherwise 0."
        for name in sorted(uncalled)
    ]


def _wide_aux_loss(subject: Subject) -> list[str]:
    """Return a warning if `aux_loss` holds a penalty too, which CompressAI's loop would ignore."""
    model = subject.model.train()
    if AUX in subject.penalties or not hasattr(model, AUX):
        return []
    named = {n: p for n, p in model.named_parameters() if p.requires_grad and not is_quantile(n)}
    if not (named and getattr(loss := model.aux_loss(), "requires_grad", False)):
        return []
    gradients = gradients_of(loss, list(named.values()), model)
    if not (reached := [n for n, g in zip(named, gradients, strict=True) if g is not None]):
        return []
    return [
        f"its aux_loss() also trains {listed(grouped(reached, named))}, with the weight 1. Give "
        f"its authors' weight as {KEY}.{AUX}."
    ]


def _cut_gradient(subject: Subject, side: int, fast: list[nn.Module]) -> list[str]:
    """Return a warning if no gradient leads from `x_hat` back to the image.

    Behind a plain `round`, the encoder still gets the rate's gradient, so the check for unused
    parameters misses this.
    """
    codec, model = subject.task.codec(), subject.model.train()
    if not isinstance(codec, LearnedCodec) or not next(model.parameters()).requires_grad:
        return []
    if (
        subject.has_own_loss
    ):  # its `x_hat`, if it has one, need not be what the loss is computed from
        return []
    x = torch.rand(2, codec.medium.samples.channels, side, side, device=codec.device)

    def leads_back(images: Tensor) -> bool:
        x_hat = codec.forward(images := images.detach().requires_grad_())["x_hat"]
        (gradient,) = gradients_of(x_hat.square().mean(), [images], model)
        return gradient is not None and bool(gradient.any())

    with fast_forms(fast):
        with contextlib.suppress(Exception):  # batch normalisation may refuse a single image
            if leads_back(x[:1]):
                return []
        rescale_activations(model, lambda: codec.forward(x))  # a gate may start at zero
        if leads_back(x):
            return []
    return [
        "no gradient leads from x_hat back to the image, so the encoder will learn only to save "
        "bits. round() and detach() cut it: in training, add noise or use quantize_ste."
    ]


def _coding_faults(subject: Subject, loader: str | None) -> list[str]:
    codec = subject.task.codec()
    if not isinstance(codec, LearnedCodec):
        return []
    faults = coding_faults(codec)
    if loader and (fatal := [fault for fault in faults if fault.fatal]):
        what = "an image" if codec.codes_in_one_call else "a clip"
        text, gap, wrapper = fatal[0].text.partition("\n\n")
        raise InputError(
            f"{type(subject.model).__name__} cannot code {what}: {text.rstrip('.')}. "
            f"Mend that, or train without real coding: loaders.{loader}=null.{gap}{wrapper}",
            "model",
        ) from fatal[0].cause
    found = [fault.text for fault in faults]
    if not codec.writes_bytes and not any(fault.fatal for fault in faults):
        both = " and ".join(f"{method_name(codec.model, m)}()" for m in ("compress", "decompress"))
        found.append(
            f"it needs both {both} to write files. Until it has them, its rate is estimated from "
            "the likelihoods, and labelled so."
        )
    return found
