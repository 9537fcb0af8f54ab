"""Builds an image task's criterion from its keys, and checks that the images suit it."""

from collections.abc import Collection
from typing import Any

import torch

from compressai_runner.codecs.learned.losses import MIN_SIDES, RateDistortion, loss_of_model
from compressai_runner.config.components import LOSSES
from compressai_runner.config.distortion import KEY, PLANES, lambda_scale, scale_of, weights_of
from compressai_runner.media.padding import Padding
from compressai_runner.media.samples import SampleFormat
from compressai_runner.perceptual import distances
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.tasks.rate_target import RateTarget

DEFAULT_LAMBDA = 0.013


def build(loss: Any, own_loss: bool, lmbda: float, distortion: Any) -> Any:
    """Return the function or module that computes the loss, and warn of keys that do not fit it."""
    if own_loss:
        if loss is not None:
            raise InputError("the task has a `loss` too. Give one or the other.", "task.own_loss")
        if lmbda != DEFAULT_LAMBDA:
            warn("task.lmbda does nothing with own_loss. Pass it under `model` or `task.forward`")
        if distortion not in ("mse", "ms-ssim"):
            warn(f"{KEY} does nothing with own_loss")
        return loss_of_model
    if callable(loss) and not isinstance(loss, type):
        return loss
    if loss is None and lambda_scale(distortion) == "ms-ssim":
        if scale_of(lmbda) == "mse":
            warn(f"lmbda {lmbda} is on the scale for MSE; for MS-SSIM, 2.4 to 220 is usual")
    elif loss is None and distortion != "mse" and scale_of(lmbda) == "ms-ssim":
        warn(f"lmbda {lmbda} is on the scale for MS-SSIM; here, 0.0018 to 0.18 is usual")
    # CompressAI's criteria call it `metric`.
    context = {"lmbda": lmbda, "distortion": distortion, "metric": distortion}
    return LOSSES.build(loss or "rate_distortion", "task.loss", **context)


def ignored(distortion: Any, target: RateTarget | None, metrics: Collection[str]) -> list[str]:
    """Return a line on each key that a user's loss or `score` shows no sign of having used."""
    lines = [
        f"loss: {KEY} has {name}, but the loss reports no such term, and may not train on it. "
        "Only the built-in loss adds it"
        for name, weight in weights_of(distortion).items()
        if weight and name in distances.NAMES and not any(name in m.lower() for m in metrics)
    ]
    if target and "lmbda" not in metrics:
        lines.append(
            "loss: task.target_bpp steers the loss in ImageTask.score, but the task reports no "
            "lmbda from there. Have it call that method, or the target does nothing"
        )
    return lines


def prepare_networks(criterion: Any, samples: SampleFormat, device: torch.device) -> None:
    """Load the built-in loss's perceptual networks, if it has any and they suit the samples."""
    if not isinstance(criterion, RateDistortion):
        return
    for name in weights_of(criterion.distortion):
        if name in distances.NAMES and samples.channels not in (1, 3):
            message = f"{name} is for RGB or gray images, not {samples.channels} bands."
            raise InputError(f"{message} Use mse or ms-ssim.", KEY)
        if name in PLANES and samples.channels != 3:
            raise InputError(f"{name} is for RGB images, not {samples}. Use mse.", KEY)
    with blaming(key=KEY):
        criterion.load_networks(device)


def check_side(distortion: Any, side: int, padding: Padding, key: str) -> None:
    """Raise `InputError` if a term of the distortion cannot measure images of this side."""
    for name in weights_of(distortion):
        if side < (least := MIN_SIDES.get(name, 0)):
            fault = (
                f"{name.upper()} needs sides over {least - 1} pixels, and here is one of {side}."
            )
            cure = f"Use a crop of {padding.length(least)} or more"
            raise InputError(f"{fault} {cure}, and images at least as large.", key)
