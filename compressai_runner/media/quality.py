"""Computes PSNR and MS-SSIM of (channels, height, width) images of integers from 0 to `peak`."""

import math
import statistics

import pytorch_msssim
import torch
import torch.nn.functional as F
from torch import Tensor

from compressai_runner.curves.measures import MAX_DB
from compressai_runner.media.samples import RGB8

# Five scales of an 11-pixel window need more than 160 pixels.
MS_SSIM_MIN_SIDE = 161
#: MS-SSIM of more pixels than this is computed in strips.
MAX_WHOLE = 3_000_000
_STRIP_PIXELS = 2**20
# From Wang, Simoncelli and Bovik (2003), as pytorch-msssim has them.
_WINDOW, _WEIGHTS = 11, (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)


def decibels(error: float) -> float:
    """Convert a relative error to dB, as -10 log10(error), capped at MAX_DB."""
    return -10 * math.log10(max(error, 10 ** (-MAX_DB / 10)))


def psnr(original: Tensor, decoded: Tensor, peak: int = RGB8.peak) -> float:
    rows, squares = max(1, _STRIP_PIXELS // original.shape[-1]), 0
    for ours, theirs in zip(original.split(rows, -2), decoded.split(rows, -2), strict=True):
        difference = ours.to(torch.int32 if peak < 2**15 else torch.int64) - theirs
        squares += int(difference.square().sum(dtype=torch.int64))
    return decibels(squares / original.numel() / peak**2)


def ms_ssim(original: Tensor, decoded: Tensor, peak: int = RGB8.peak) -> float | None:
    """Return the MS-SSIM of two images, or None if they are too small for it."""
    if min(original.shape[1:]) < MS_SSIM_MIN_SIDE:
        return None
    if original[0].numel() > MAX_WHOLE:
        planes = zip(original, decoded, strict=True)
        return statistics.fmean(_ms_ssim_in_strips(*pair, peak) for pair in planes)
    return pytorch_msssim.ms_ssim(original[None].float(), decoded[None].float(), peak).item()


def _ms_ssim_in_strips(original: Tensor, decoded: Tensor, peak: int) -> float:
    """Compute one channel's MS-SSIM as the library does, with each scale's mean taken in strips.

    The library would hold 300 bytes for each pixel. Strips that share a window's height less one
    have every window once, so only the order of the sum differs.
    """
    pair, product = [plane[None, None].float() for plane in (original, decoded)], 1.0
    for scale, weight in enumerate(_WEIGHTS, 1):
        height, width = pair[0].shape[2:]
        rows, windows = max(4 * _WINDOW, _STRIP_PIXELS // width), height - _WINDOW + 1
        # All scales but the last leave out luminance, whose term a huge constant turns into 1.
        constants = (0.01 if scale == len(_WEIGHTS) else 1e6, 0.03)
        total = 0.0
        for top in range(0, windows, rows):
            ours, theirs = (each[:, :, top : top + rows + _WINDOW - 1] for each in pair)
            mean = pytorch_msssim.ssim(ours, theirs, peak, K=constants).item()
            total += mean * min(rows, windows - top)
        product *= max(total / windows, 0) ** weight
        pair = [F.avg_pool2d(each, 2, padding=(height % 2, width % 2)) for each in pair]
    return product
