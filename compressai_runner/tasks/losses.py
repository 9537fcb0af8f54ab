"""The rate-distortion loss, on CompressAI's scale of lambda."""

from typing import Annotated, Any, Literal

import pytorch_msssim
import torch.nn.functional as F
from pydantic import BeforeValidator
from torch import Tensor, nn

from compressai_runner.config.schema import Positive
from compressai_runner.models.entropy import total_bits


def _spelling(value: Any) -> Any:
    text = str(value).lower().replace("_", "-")
    return "ms-ssim" if text == "msssim" else text


Distortion = Annotated[Literal["mse", "ms-ssim"], BeforeValidator(_spelling)]


def bits_per_pixel(output: dict[str, Any], target: Tensor) -> Tensor:
    return total_bits(output["likelihoods"]) / (target.numel() / target.shape[1])


def rate_distortion(
    output: dict[str, Any], target: Tensor, lmbda: float | Tensor, distortion: Distortion
) -> dict[str, Tensor]:
    rate = bits_per_pixel(output, target)
    if distortion == "mse":
        mse = F.mse_loss(output["x_hat"], target)
        return {"loss": rate + lmbda * 255**2 * mse, "bpp_loss": rate, "mse": mse}
    similarity = pytorch_msssim.ms_ssim(output["x_hat"], target, data_range=1)
    return {"loss": rate + lmbda * (1 - similarity), "bpp_loss": rate, "ms_ssim": similarity}


class RateDistortion(nn.Module):
    """bpp + lmbda * 255^2 * MSE, or bpp + lmbda * (1 - MS-SSIM)."""

    def __init__(self, lmbda: Positive = 0.013, distortion: Distortion = "mse") -> None:
        super().__init__()
        self.lmbda = lmbda
        self.distortion = distortion

    def forward(self, output: dict[str, Any], target: Tensor) -> dict[str, Tensor]:
        return rate_distortion(output, target, self.lmbda, self.distortion)
