"""Image compression at several rates with one of CompressAI's `*-vbr` models."""

from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.learned.variable_rate import STAGE, VariableRateCodec, checked_levels
from compressai_runner.config.schema import Count, Whole
from compressai_runner.data.sources import image_in
from compressai_runner.models.entropy import bottlenecks
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.losses import Distortion, rate_distortion

# CompressAI's lambdas for MS-SSIM, beside those for MSE in `model.lmbda`.
_MS_SSIM_LAMBDAS = (2.4, 4.58, 8.73, 16.64, 31.73, 60.5, 115.37, 220.0)


class VariableRateTask(ImageTask):
    """Trains one of CompressAI's `*-vbr` models for several rates, which are called levels.

    Each training batch draws one level at random, and uses that level's lambda. Validation reports
    the mean over the levels.

    Args:
        model: The variable-rate model, which the runner supplies.
        levels: The levels to train, score and export, counted from 0. By default, all.
        distortion: The distortion to minimise. With `mse` the lambdas are the model's own, and with
            `ms-ssim` they are 2.4 to 220.
        pad_multiple: The multiple to which the sides of validation and inference images are padded.
    """

    def __init__(
        self,
        model: Any,
        levels: list[Whole] | None = None,
        distortion: Distortion = "mse",
        pad_multiple: Count = 64,
    ) -> None:
        super().__init__(model, distortion=distortion, loss=self._loss, pad_multiple=pad_multiple)
        with blaming(key="task.levels" if hasattr(model, "Gain") else "model"):
            self.levels = checked_levels(model, levels)
        lambdas = model.lmbda if distortion == "mse" else _MS_SSIM_LAMBDAS
        if len(lambdas) != len(model.Gain):
            raise InputError(f"it has {len(model.Gain)} gains for {len(lambdas)} lambdas.", "model")
        self._levels = torch.tensor(self.levels, device=self._device)
        self._lambdas = torch.tensor(lambdas, device=self._device)
        self._bottlenecks = list(bottlenecks(model).values())

    def loss(self, batch: Any) -> dict[str, Tensor]:
        """Compute the metrics at one random level, or outside training their mean over all."""
        x = self.medium.samples.to_float(image_in(batch))
        if not self.model.training:
            scores = [self.score(self._held_out(x, level), x) for level in self.levels]
            return {key: torch.stack([each[key] for each in scores]).mean() for key in scores[0]}
        # As a tensor, so that a compiled step or a replayed graph draws anew each time.
        level = self._levels.index_select(
            0, torch.randint(len(self.levels), (1,), device=self._device)
        )
        run = self._at_gain
        if hasattr(self.model, "ste_recursive"):  # a compiler would unroll its loop over positions
            run = torch.compiler.disable(run)
        # The models detach their gains, so the quantiser's steps keep their order in training.
        output = run(x, self.model.Gain.detach().index_select(0, level))
        metrics = self.score({**output, "lmbda": self._lambdas.index_select(0, level).sum()}, x)
        return metrics | {"level": level.float().sum()}

    def codec(self) -> VariableRateCodec:
        return VariableRateCodec(self.model, self.pad_multiple, self.levels)

    def _aux_loss(self) -> Any:
        """Sum all bottlenecks' losses. The model's own sum misses the one of `vr_entbttlnck`."""
        return sum(each.loss() for each in self._bottlenecks)

    def _at_gain(self, x: Tensor, gain: Tensor) -> dict[str, Any]:
        """Run the model with `gain` as its only level, since it takes no tensor as a level."""
        return torch.func.functional_call(
            self.model, {"Gain": gain}, (x,), {"stage": STAGE, "s": 0}, tie_weights=False
        )

    def _held_out(self, x: Tensor, level: int) -> dict[str, Any]:
        output = self.model(self.medium.pad(x, self.pad_multiple), stage=STAGE, s=level)
        x_hat = self.medium.unpad(output["x_hat"], *x.shape[-2:])
        return {**output, "x_hat": x_hat, "lmbda": self._lambdas[level]}

    def _loss(self, output: dict[str, Any], target: Tensor) -> dict[str, Tensor]:
        return rate_distortion(output, target, output["lmbda"], self.distortion)
