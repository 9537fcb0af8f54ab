"""Quality measures between two 8-bit images of (3, height, width)."""

import math
from collections.abc import Callable

import pytorch_msssim
import torch
from torch import Tensor

# Five scales of an 11-pixel window need more than 160 pixels.
MS_SSIM_MIN_SIDE = 161
# What identical images score, since JSON has no infinity.
MAX_DB = 100.0


def decibels(error: float) -> float:
    return -10 * math.log10(max(error, 10 ** (-MAX_DB / 10)))


def psnr(original: Tensor, decoded: Tensor) -> float:
    difference = original.int() - decoded.int()
    squares = difference.square().sum(dtype=torch.int64).item()
    return decibels(squares / original.numel() / 255**2)


def ms_ssim(original: Tensor, decoded: Tensor) -> float | None:
    if min(original.shape[1:]) < MS_SSIM_MIN_SIDE:
        return None
    return pytorch_msssim.ms_ssim(original[None].float(), decoded[None].float(), 255).item()


# By their names in result files. A measure that does not apply to an image returns None.
METRICS: dict[str, Callable[[Tensor, Tensor], float | None]] = {
    "psnr-rgb": psnr,
    "ms-ssim-rgb": ms_ssim,
}
