"""Measures the quality of (channels, height, width) images of integers from 0 to `peak`."""

import math
import statistics
from collections.abc import Iterable, Sequence

import pytorch_msssim
import torch
import torch.nn.functional as F
from torch import Tensor

from compressai_runner.curves.result.measures import MAX_DB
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
        difference = ours.to(torch.int32 if peak < 2**15 else torch.float64) - theirs
        squares += int(difference.square().sum())
    return decibels(squares / original.numel() / peak**2)


def blank_psnrs(planes: Iterable[Tensor], keys: Sequence[str]) -> list[str]:
    """Return the keys of the planes that have a single value, and the picture's own if all do."""
    found = [key for key, plane in zip(keys, planes, strict=True) if (plane == plane[0, 0]).all()]
    return [*found, "psnr", "psnr-rgb"] if len(found) == len(keys) else found


def largest_error(original: Tensor, decoded: Tensor) -> int:
    """Return the largest difference of any sample."""
    return max(int((a.int() - b).abs().max()) for a, b in zip(original, decoded, strict=True))


def spectral_angle(original: Tensor, decoded: Tensor, zero: float = 0) -> float | None:
    """Return the mean angle in degrees between each pixel's two vectors of bands.

    `zero` is the sample that stands for no signal. Pixels of the original that have none point
    nowhere, and are left out. Without any other, the result is None.
    """
    rows, total, count = max(1, _STRIP_PIXELS // original[:, 0].numel()), 0.0, 0
    for strips in zip(original.split(rows, 1), decoded.split(rows, 1), strict=True):
        ours, theirs = (strip.double() - zero for strip in strips)
        lengths = ours.norm(dim=0)
        # A pixel that is decoded to nothing is at a right angle.
        cosines = (ours * theirs).sum(0) / (lengths * theirs.norm(dim=0)).clamp(min=1e-30)
        angles = cosines[lengths >= 1].clamp(-1, 1).acos().rad2deg()
        total, count = total + float(angles.sum()), count + len(angles)
    return total / count if count else None


def ms_ssim(original: Tensor, decoded: Tensor, peak: int = RGB8.peak) -> float | None:
    """Return the MS-SSIM of two images, or None if they are too small for it."""
    if min(original.shape[1:]) < MS_SSIM_MIN_SIDE:
        return None
    if original.numel() > 3 * MAX_WHOLE or original[0].numel() > MAX_WHOLE:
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
