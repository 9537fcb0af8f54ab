"""The rate-distortion loss, on CompressAI's scale of lambda."""

from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator
from pytorch_msssim.ssim import _ssim
from torch import Tensor, nn

from compressai_runner.config.schema import Positive
from compressai_runner.media.quality import MS_SSIM_MIN_SIDE
from compressai_runner.models.outputs import predicted_bits, scalars

# Of the five scales, from Wang, Simoncelli and Bovik (2003), as in pytorch-msssim.
_MS_SSIM_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def _spelling(value: Any) -> Any:
    text = str(value).lower().replace("_", "-")
    return "ms-ssim" if text == "msssim" else text


Distortion = Annotated[Literal["mse", "ms-ssim"], BeforeValidator(_spelling)]


def bits_per_pixel(output: dict[str, Any], target: Tensor) -> Tensor:
    """Return the rate that the output predicts, in bits per pixel of `target`."""
    if (bits := predicted_bits(output, target)) is None:
        raise KeyError("likelihoods")
    return bits / (target.numel() / target.shape[1])


def loss_of_model(output: dict[str, Any], target: Tensor) -> dict[str, Tensor]:
    """Return the `loss` that the model has computed, and the other numbers in its output."""
    # `bpp` is the name of the rate that bytes give. The task logs this one under another.
    return {key: value for key, value in scalars(output, target).items() if key != "bpp"}


def ms_ssim(x_hat: Tensor, target: Tensor) -> Tensor:
    """Compute pytorch-msssim's MS-SSIM for values from 0 to 1, in a form that a CUDA graph allows.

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
    return torch.where(product == 0, error.detach() - error, product).mean()


def rate_distortion(
    output: dict[str, Any], target: Tensor, lmbda: float | Tensor, distortion: Distortion
) -> dict[str, Tensor]:
    """Return the rate-distortion `loss`, with its parts: `bpp_loss`, and `mse` or `ms_ssim`."""
    rate = bits_per_pixel(output, target)
    if distortion == "mse":
        mse = F.mse_loss(output["x_hat"], target)
        return {"loss": rate + lmbda * 255**2 * mse, "bpp_loss": rate, "mse": mse}
    similarity = ms_ssim(output["x_hat"], target)
    return {"loss": rate + lmbda * (1 - similarity), "bpp_loss": rate, "ms_ssim": similarity}


class RateDistortion(nn.Module):
    """Computes the loss `bpp + lmbda * 255^2 * MSE`, or `bpp + lmbda * (1 - MS-SSIM)`.

    Args:
        lmbda: The weight of distortion against rate, on CompressAI's scale. The task supplies it.
        distortion: The distortion to minimise: `mse` or `ms-ssim`. The task supplies it.
    """

    def __init__(self, lmbda: Positive = 0.013, distortion: Distortion = "mse") -> None:
        super().__init__()
        self.lmbda = lmbda
        self.distortion = distortion

    def forward(self, output: dict[str, Any], target: Tensor) -> dict[str, Tensor]:
        return rate_distortion(output, target, self.lmbda, self.distortion)
