"""The rate-distortion loss, on CompressAI's scale of lambda."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pytorch_msssim.ssim import _ssim
from torch import Tensor, nn

from compressai_runner.config.distortion import (
    PLANES,
    SCALES,
    Distortion,
    checked,
    lambda_unit,
    weights_of,
)
from compressai_runner.config.schema import Positive
from compressai_runner.media.quality import MS_SSIM_MIN_SIDE
from compressai_runner.models.outputs import bits_per_pixel, scalars
from compressai_runner.perceptual import distances
from compressai_runner.support.constants import kept
from compressai_runner.support.ycbcr import ycbcr_of

#: The shortest side that a term can measure.
MIN_SIDES = {"ms-ssim": MS_SSIM_MIN_SIDE} | dict.fromkeys(distances.NAMES, distances.MIN_SIDE)
# Of the five scales, from Wang, Simoncelli and Bovik (2003), as in pytorch-msssim.
_MS_SSIM_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def loss_of_model(output: dict[str, Any], target: Tensor) -> dict[str, Tensor]:
    """Return the `loss` that the model has computed, and the other numbers in its output."""
    # `bpp` is the name of the rate that bytes give. The task logs this one under another.
    return {key: value for key, value in scalars(output, target).items() if key != "bpp"}


def ms_ssim(x_hat: Tensor, target: Tensor) -> Tensor:
    """Compute pytorch-msssim's MS-SSIM of each channel, in a form that a CUDA graph allows.

    The library's own version makes the host wait three times: it uploads its window and its
    weights, and the backward pass of its `prod` looks for zeros.

    The value is the library's, and so is the gradient wherever that has one. It has none for a
    channel whose MS-SSIM is clamped to 0, as a new model's often is, so that such a model would
    never start to learn. There the gradient is that of the negative mean absolute error.
    """
    if min(target.shape[-2:]) < MS_SSIM_MIN_SIDE:
        raise ValueError(f"MS-SSIM needs sides over 160 pixels, not {tuple(target.shape[-2:])}")
    offsets = torch.arange(-5, 6, dtype=torch.float32, device=target.device)
    window = torch.exp(-(offsets**2) / (2 * 1.5**2))
    window = (window / window.sum()).repeat(target.shape[1], 1, 1, 1)
    error = (x_hat - target).abs().mean((2, 3))
    product: Any = 1
    for weight in _MS_SSIM_WEIGHTS[:-1]:
        _, contrast = _ssim(x_hat, target, data_range=1, win=window)
        product = product * contrast.relu() ** weight
        padding = [side % 2 for side in target.shape[2:]]
        x_hat, target = (F.avg_pool2d(each, 2, padding=padding) for each in (x_hat, target))
    similarity, _ = _ssim(x_hat, target, data_range=1, win=window)
    product = product * similarity.relu() ** _MS_SSIM_WEIGHTS[-1]
    return torch.where(product == 0, error.detach() - error, product)


def _squared_errors(x_hat: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return each picture's MSE in RGB and in the planes of YCbCr, from one pass over its pixels.

    All follow from the mean products of the three channels' errors, since the planes are linear.
    """
    errors = (x_hat - target).flatten(2)
    # The forms are symmetric, so both factors have one gradient. The transposed one's is slow.
    products = errors @ errors.detach().mT / errors.shape[2]
    products = 2 * products - products.detach()
    terms = products.flatten(1) @ kept(_quadratic_forms, errors.device).to(errors.dtype)
    return dict(zip(("mse", *PLANES), terms.unbind(1), strict=True))


def _quadratic_forms(device: torch.device) -> Tensor:
    """Return the weights of those nine products in each of the four terms."""
    planes = (torch.outer(plane, plane) for plane in ycbcr_of(*torch.eye(3)))
    return torch.stack([torch.eye(3) / 3, *planes]).flatten(1).T.to(device)


class _Networks:
    """Loads each perceptual distance at its first use, so that coding alone needs none.

    It is no module and has no `__dict__`. So the frozen weights are in no state dict, and neither
    a snapshot nor a graph's check copies them.
    """

    __slots__ = ("_loaded",)

    def __init__(self) -> None:
        self._loaded: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}

    def get(self, name: str, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        if name not in self._loaded:
            self._loaded[name] = distances.load_distance(name, device)
        return self._loaded[name]


class RateDistortion(nn.Module):
    """Computes the loss `bpp + lmbda * distortion`, and logs each of the distortion's terms.

    For `mse` the distortion is `255^2 * MSE`, and for `ms-ssim` it is `1 - MS-SSIM`. For weights,
    it is the weighted sum of `255^2 * MSE`, `1280 * (1 - MS-SSIM)`, `500 * LPIPS` and
    `500 * DISTS`, which is divided by 1280 if it has MS-SSIM and no MSE. `mse-y`, `mse-u` and
    `mse-v` are the MSEs of the planes of YCbCr, on the scale of `mse`.

    Args:
        lmbda: The weight of distortion against rate, on CompressAI's scale. The task supplies it.
        distortion: One term's name, or a mapping of their weights. The task supplies it.
    """

    def __init__(self, lmbda: Positive = 0.013, distortion: Distortion = "mse") -> None:
        super().__init__()
        self.lmbda = lmbda
        self.distortion = checked(distortion)
        self._networks = _Networks()

    def load_networks(self, device: torch.device) -> None:
        """Load the networks now, so that missing weights are found before the run starts."""
        for name in weights_of(self.distortion):
            if name in distances.NAMES:
                self._networks.get(name, device)

    def forward(
        self, output: dict[str, Any], target: Tensor, lmbda: Tensor | float | None = None
    ) -> dict[str, Tensor]:
        """Return the `loss`, `bpp_loss` and each term.

        A `lmbda` stands in for the module's own. It may have an entry for each picture.
        """
        loss = rate = bits_per_pixel(output, target)
        factor = self.lmbda if lmbda is None else lmbda
        unit, terms = lambda_unit(self.distortion), {}
        is_each = isinstance(factor, Tensor) and factor.ndim == 1
        weights = weights_of(self.distortion)
        squared = _squared_errors(output["x_hat"], target) if weights.keys() & {*PLANES} else {}
        for name, weight in weights.items():
            x_hat = output["x_hat"] if weight else output["x_hat"].detach()
            value = (
                squared[name] if name in squared else self._measure(name, x_hat, target, is_each)
            )
            if not is_each:
                value = value.mean()
            elif value.ndim > 1:
                value = value.flatten(1).mean(1)
            terms[name.replace("-", "_")] = value.mean()
            if weight:
                error = 1 - value if name == "ms-ssim" else value
                loss = loss + (factor * (weight * SCALES[name] / unit) * error).mean()
        return {"loss": loss, "bpp_loss": rate, **terms}

    def _measure(self, name: str, x_hat: Tensor, target: Tensor, is_each: bool) -> Tensor:
        """Return values whose mean is the term. With `is_each`, each picture has a row."""
        if name == "mse":
            return F.mse_loss(x_hat, target, reduction="none" if is_each else "mean")
        if name == "ms-ssim":
            return ms_ssim(x_hat, target)
        as_rgb = (each.expand(-1, 3, -1, -1) for each in (x_hat, target))  # one band is gray
        return self._networks.get(name, target.device)(*as_rgb)
