"""Image compression at several rates with one model."""

from collections.abc import Collection, Generator
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from compressai_runner.codecs.learned.losses import RateDistortion
from compressai_runner.codecs.learned.rate_control import (
    STAGE,
    Gains,
    Lambdas,
    RateValues,
)
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.config.coding_keys import CodingKeys
from compressai_runner.config.distortion import Distortion, checked, lambda_scale
from compressai_runner.config.schema import Count, NonNegative, Whole
from compressai_runner.data.sources import image_in
from compressai_runner.models.entropy import bottlenecks
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.levels import Levels


class VariableRateTask(ImageTask):
    """Trains one model for several rates, which are called levels.

    The model is one of CompressAI's `*-vbr`, or your own with an argument such as `qp` or `lmbda`.
    Each training batch draws one level at random, and uses that level's lambda. Validation reports
    the mean over the levels.

    Args:
        model: The variable-rate model, which the runner supplies.
        levels: The levels to train, score and export, counted from 0. By default, all.
        distortion: The distortion to minimise, a name or weights, as in the image task.
        own_loss: Whether to minimise the `loss` that the model's `forward` returns.
        penalties: Terms to add to the training loss, as in the image task.
        lmbdas: The lambda of each level, or those of the first and the last. By default, a `*-vbr`
            model's own, or CompressAI's eight for an argument such as `lmbda`.
        rate_argument: The argument of your model's `forward` that chooses the rate. By default, the
            one with a name such as `qp` or `lmbda`, or else the one that has no default.
        rate_values: That argument's value at each level, or how many values there are from 0 up. By
            default, the level's lambda for an argument such as `lmbda`, and else its number.
        rate_tensor: Whether `forward` gets the value as a tensor with an entry for each image,
            instead of as a number.
        pad_multiple: The multiple to which the sides of validation and inference images are padded.
        **coding: The other keys that say how the model is given its pictures.
    """

    def __init__(
        self,
        model: Any,
        *,
        levels: list[Whole] | None = None,
        distortion: Distortion = "mse",
        own_loss: bool | None = None,
        penalties: dict[str, NonNegative] | None = None,
        lmbdas: Lambdas | None = None,
        rate_argument: str | None = None,
        rate_values: RateValues | None = None,
        rate_tensor: bool | None = None,
        pad_multiple: Count = 64,
        **coding: Unpack[CodingKeys],
    ) -> None:
        distortion = checked(distortion)
        self._rate_distortion = RateDistortion(distortion=distortion)
        super().__init__(
            model,
            distortion=distortion,
            loss=None if own_loss else self._loss,
            own_loss=own_loss,
            penalties=penalties,
            pad_multiple=pad_multiple,
            **coding,
        )
        self._rate_keys = {
            "distortion": lambda_scale(distortion),
            "forward": coding.get("forward"),
            "own_loss": own_loss,
            "lmbdas": lmbdas,
            "rate_argument": rate_argument,
            "rate_values": rate_values,
            "rate_tensor": rate_tensor,
        }
        self._keys |= self._rate_keys | {"levels": levels}
        self._levels = Levels(model, self._keys)
        self._control, self.levels = self._levels.control, self._levels.trained
        self._bottlenecks = list(bottlenecks(model).values())

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Compute the metrics at one random level, or outside training their mean over all."""
        x = self.medium.samples.for_model(image_in(batch))
        if not self.model.training:
            scores = [self.score(self._held_out(x, level), x) for level in self.levels]
            return {key: torch.stack([each[key] for each in scores]).mean() for key in scores[0]}
        level = self._levels.draw(1)
        lmbda = self._levels.lambdas.index_select(0, level).sum()
        output = self._with_lambda(self._at(x, level), lmbda)
        return self.score(output, x) | {"level": level.float().sum()}

    codec_for = VariableRateCodec.from_task

    def keys_of_objective(self) -> dict[str, Any]:
        return super().keys_of_objective() | self._rate_keys

    def _aux_loss(self) -> Any:
        """Sum all bottlenecks' losses. A `*-vbr` model's own sum misses that of `vr_entbttlnck`."""
        if isinstance(self._control, Gains):
            return sum(each.loss() for each in self._bottlenecks)
        return super()._aux_loss()

    def _at(self, x: Tensor, level: Tensor) -> dict[str, Any]:
        """Run the model for training, at a level that is on the device."""
        if isinstance(control := self._control, Gains):
            run = self._at_gain
            if hasattr(self.model, "ste_recursive"):  # a compiler would unroll its loop
                run = torch.compiler.disable(run)
            # The models detach their gains, so the quantiser's steps keep their order in training.
            return run(x, self.model.Gain.detach().index_select(0, level))
        return self._forward(x, control.drawn(level, len(x)))

    def _at_gain(self, x: Tensor, gain: Tensor) -> dict[str, Any]:
        """Run the model with `gain` as its only level, since it takes no tensor as a level."""
        arguments = self._options.arguments.of("forward", training=True) | {"stage": STAGE, "s": 0}

        def model(x: Tensor, **given: Any) -> Any:
            weights = {"Gain": gain}
            return torch.func.functional_call(self.model, weights, (x,), given, tie_weights=False)

        return self._in_its_range(model, x, arguments)

    def _held_out(self, x: Tensor, level: int) -> dict[str, Any]:
        if isinstance(self._control, Gains):
            at = {"stage": STAGE, "s": level}
        else:
            at = self._control.arguments("forward", level, len(x))
        return self._with_lambda(self._forward(x, at), self._levels.lambdas[level])

    def _with_lambda(self, output: dict[str, Any], lmbda: Tensor) -> dict[str, Any]:
        return output if self._own_loss else {**output, "lmbda": lmbda}

    def _loss(self, output: dict[str, Any], target: Tensor) -> dict[str, Tensor]:
        return self._rate_distortion(output, target, output["lmbda"])

    def _loss_module(self) -> Any:
        return self.criterion if self._own_loss else self._rate_distortion

    def _check_kind_of_model(self) -> None:
        super()._check_kind_of_model()
        self._remarks += self._levels.remarks()

    def _trained_arguments(self) -> Collection[str]:
        return {*super()._trained_arguments(), *self._control.arguments("forward", 0)}

    def _other_ways(self) -> Generator[None, None, None]:
        return self._levels.each_in_turn()
