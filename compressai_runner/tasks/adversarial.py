"""Image compression against a discriminator, in one forward and one backward pass."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Unpack

from compressai_runner.config.coding_keys import CodingKeys
from compressai_runner.config.distortion import SCALES, Distortion, lambda_unit
from compressai_runner.config.schema import Count, NonNegative, Positive
from compressai_runner.data.sources import image_in
from compressai_runner.models.arguments import further_parameters
from compressai_runner.support.errors import InputError, describe, is_out_of_memory
from compressai_runner.tasks.criteria import DEFAULT_LAMBDA
from compressai_runner.tasks.image import ImageTask

#: The name of the discriminator among a run's models, and of its optimiser.
DISCRIMINATOR = "discriminator"
_KEY = f"models.{DISCRIMINATOR}"


class AdversarialTask(ImageTask):
    """Trains an image codec for one rate, and also to fool a discriminator that trains with it.

    The discriminator is `models.discriminator`, and its optimiser `optimizers.discriminator`. The
    runner adds a `patch-discriminator` and Adam where they are not given. Validation leaves the
    discriminator out.

    Args:
        model: The model, which the runner supplies.
        models: All the run's models by name, which the runner supplies.
        lmbda: The weight of distortion, and of the adversarial term, against rate.
        distortion: The distortion to minimise, a name or weights, as in the image task.
        weight: The weight of the adversarial term, on the scale of a weight of `lpips`.
        loss: The criterion, to which the adversarial term is added, as in the image task.
        own_loss: Whether that term is added to the `loss` that the model's `forward` returns.
        penalties: Terms to add to the training loss, as in the image task.
        target_bpp: A rate to steer lambda to, as in the image task.
        pad_multiple: The multiple to which the sides of validation and inference images are padded.
        **coding: The other keys that say how the model is given its pictures.
    """

    minimised = (*ImageTask.minimised, "discriminator_loss")
    default_models: ClassVar = {DISCRIMINATOR: {"type": "patch-discriminator"}}
    default_optimizers: ClassVar = {
        DISCRIMINATOR: {"type": "adam", "lr": 2e-4, "betas": [0.5, 0.999]}
    }

    def __init__(
        self,
        model: Any,
        models: Mapping[str, nn.Module],
        *,
        lmbda: Positive = 0.013,
        distortion: Distortion = "mse",
        weight: NonNegative = 0.1,
        loss: Any = None,
        own_loss: bool | None = None,
        penalties: dict[str, NonNegative] | None = None,
        target_bpp: Positive | None = None,
        pad_multiple: Count = 64,
        **coding: Unpack[CodingKeys],
    ) -> None:
        super().__init__(
            model,
            DEFAULT_LAMBDA if own_loss else lmbda,  # which then weighs only the adversarial term
            distortion,
            loss,
            own_loss=own_loss,
            penalties=penalties,
            target_bpp=target_bpp,
            pad_multiple=pad_multiple,
            **coding,
        )
        self.weight = weight
        if own_loss:
            self._first_lmbda = lmbda
        self.discriminator = models[DISCRIMINATOR]
        #: The names of what its `forward` needs after the picture.
        self._conditions = _conditions_of(self.discriminator)

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Compute the image task's metrics, and in training the two adversarial losses.

        The codec's loss goes through detached copies of the discriminator's weights, and the
        discriminator's through a detached picture. So one backward pass of their sum gives each
        model only the gradient of its own loss.
        """
        x = self.medium.samples.for_model(image_in(batch))
        output = self.forward(x)
        if not self.model.training:
            return self.score(output, x)
        x_hat, given = output["x_hat"].float(), self._given(output, x)
        weights = dict(self.discriminator.named_parameters())
        real, fake = (self._logits(weights, each, given) for each in (x, x_hat.detach()))
        fooling = self._logits({name: w.detach() for name, w in weights.items()}, x_hat, given)
        terms = {
            "adversarial_loss": _cross_entropy(fooling, 1),
            "discriminator_loss": _cross_entropy(real, 1) + _cross_entropy(fake, -1),
        }
        scale = self._first_lmbda * self.weight * SCALES["lpips"] / lambda_unit(self.distortion)
        added = scale * terms["adversarial_loss"]
        return self.score(output, x, added) | terms

    def _given(self, output: Mapping[str, Any], x: Tensor) -> dict[str, Tensor]:
        """Return the discriminator's further arguments, through which no gradient passes."""
        offered = {k: v for k, v in {**output, "original": x}.items() if isinstance(v, Tensor)}
        for name in self._conditions:
            if name not in offered:
                names = ", ".join(sorted(offered.keys() - {"x_hat"}))
                cure = f"Give it one of these names ({names}), or have the model return it."
                raise InputError(f"its forward() needs `{name}` after the picture. {cure}", _KEY)
        return {name: offered[name].detach() for name in self._conditions}

    def _logits(
        self, weights: dict[str, Any], picture: Tensor, given: dict[str, Tensor]
    ) -> list[Tensor]:
        found = torch.func.functional_call(self.discriminator, weights, (picture,), given)
        return list(found) if isinstance(found, list | tuple) else [found]

    def _check_crop(self, side: int, key: str) -> None:
        """Also try the discriminator, so that its faults are not blamed on the codec."""
        super()._check_crop(side, key)
        self.model.train()
        given = self._given(self.forward(x := self._noise(side)), x)
        name = type(self.discriminator).__name__
        try:
            logits = self._logits({}, x, given)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            message = f"{name} fails on pictures of shape {list(x.shape)}: {describe(error)}"
            raise InputError(message, _KEY) from error
        if not logits or not all(isinstance(each, Tensor) for each in logits):
            raise InputError(f"{name} must return logits: a tensor, or a list of them.", _KEY)


def _conditions_of(discriminator: nn.Module) -> list[str]:
    named = further_parameters(discriminator, "forward").values()
    return [p.name for p in named if p.default is p.empty or p.name == "original"]


def _cross_entropy(logits: list[Tensor], label: int) -> Tensor:
    """Return the mean loss of logits that should be high (label 1) or low (label -1)."""
    return torch.stack([F.softplus(-label * each.float()).mean() for each in logits]).mean()
