"""Computes PSNR and MS-SSIM of (channels, height, width) images of integers from 0 to `peak`."""

import math

import pytorch_msssim
import torch
from torch import Tensor

from compressai_runner.curves.measures import MAX_DB
from compressai_runner.media.samples import RGB8

# Five scales of an 11-pixel window need more than 160 pixels.
MS_SSIM_MIN_SIDE = 161


def decibels(error: float) -> float:
    """Convert a relative error to dB, as -10 log10(error), capped at MAX_DB."""
    return -10 * math.log10(max(error, 10 ** (-MAX_DB / 10)))


def psnr(original: Tensor, decoded: Tensor, peak: int = RGB8.peak) -> float:
    difference = original.to(torch.int32 if peak < 2**15 else torch.int64) - decoded
    squares = difference.square().sum(dtype=torch.int64).item()
    return decibels(squares / original.numel() / peak**2)


def ms_ssim(original: Tensor, decoded: Tensor, peak: int = RGB8.peak) -> float | None:
    """Return the MS-SSIM of two images, or None if they are too small for it."""
    if min(original.shape[1:]) < MS_SSIM_MIN_SIDE:
        return None
    return pytorch_msssim.ms_ssim(original[None].float(), decoded[None].float(), peak).item()
