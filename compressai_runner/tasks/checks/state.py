"""Checks that all a video model remembers passes through its state."""

import contextlib
from typing import Any

from torch import Tensor

from compressai_runner.codecs.learned.trials.sizes import unset_argument
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.models.attributes import watching
from compressai_runner.models.faults import calling
from compressai_runner.models.restoring import rescale_activations, restored
from compressai_runner.models.video.interface import is_adapted
from compressai_runner.models.video.state import differences, opaque_leaves
from compressai_runner.support import rng
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.checks.calls import check_crop


def check_state(codec: LearnedVideoCodec) -> None:
    """Raise InputError unless a frame and a state give the same output whenever they are passed."""
    model = codec.model
    _check_signature(codec)
    side = codec.padding.length(128)
    x = codec.trial_input(side, side)
    with restored([model], keep_new=True), codec.exact():
        check_crop(codec, side, "task.pad_multiple")
        with calling(model, "forward"):
            fault = _round_trip_fault(codec, x)
    # New weights may round all latents to zero. A failure under our own scaling is no fault.
    with restored([model]), codec.exact(), contextlib.suppress(Exception):
        rescale_activations(model, lambda: codec.forward(x))
        fault = fault or _round_trip_fault(codec, x)
    if fault:
        raise InputError(fault, "model")


def _round_trip_fault(codec: LearnedVideoCodec, x: Tensor) -> str | None:
    """Pass one frame and state twice, with another clip in between."""
    name, frame = type(codec.model).__name__, x.flip(3)[:, None]
    state = codec.forward_group(x[:, None], codec.first_state(x))["state"]
    for place, leaf in opaque_leaves(state).items():
        return (
            f"in what {name}.forward_frame() returns, {place} is a {type(leaf).__name__}. Make the "
            "state of tensors and numbers, in tuples, lists and dicts."
        )
    changed = watching(codec.model)
    with rng.preserved(codec.device):
        first = codec.forward_group(frame, state)
    with rng.preserved(codec.device):
        codec.forward(x.flip(2))
    if not differences(_tensors(first), _tensors(codec.forward_group(frame, state))):
        return None
    cause = "It changes a tensor of its state in place, or keeps one in a global. Copy that"
    if written := [f"self.{each}" for each in changed()]:
        cause = f"It keeps {listed(written)}. Pass that in the state"
    return (
        f"the state of {name} does not round-trip: forward_frame() gives another output for the "
        f"same frame and state. {cause}, as the wrapper in docs/kinds/video.md does."
    )


def _tensors(output: dict[str, Any]) -> dict[str, Any]:
    """Leave out what a model returns only to be logged, such as a time."""
    return {key: output.get(key) for key in ("x_hat", "likelihoods", "bpp", "loss", "state")}


def _check_signature(codec: LearnedVideoCodec) -> None:
    model, name = codec.model, type(codec.model).__name__
    if unset := unset_argument(codec):
        raise InputError(
            f"{name}.forward_frame() needs `{unset}`. Add task.forward.{unset}, or, if that "
            "chooses the rate, task.rate_values and task.lmbdas.",
            "task.forward",
        )
    defining = (c for c in type(model).__mro__ if vars(c).keys() & {"forward", "forward_inter"})
    if is_adapted(model) and "forward_inter" not in vars(next(defining, type(model))):
        raise InputError(
            f"{name} overrides forward(), which is not called: frames are trained one at a time. "
            "Override forward_keyframe() and forward_inter(), or write forward_frame().",
            "model",
        )
