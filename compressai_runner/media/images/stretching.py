"""Makes imagery visible: up to three of its bands as 8-bit RGB, with their contrast stretched."""

import math

import torch
from torch import Tensor

_PERCENTILES = 2, 98
_MOST_SAMPLES = 2**20


def stretched(pixels: Tensor, original: Tensor) -> Tensor:
    """Return pixels as 8-bit RGB. The stretch is the original's, so that pictures compare."""
    low, high = limits(original)
    shown = (_shown(pixels).float() - low[:, None, None]) / (high - low)[:, None, None]
    return (255 * shown).round_().clamp_(0, 255).byte().expand(3, -1, -1).contiguous()


def limits(original: Tensor) -> tuple[Tensor, Tensor]:
    """Return the samples that are drawn as black and as white, in each band that is shown."""
    step = math.ceil(math.sqrt(original[0].numel() / _MOST_SAMPLES))
    values = _shown(original)[:, ::step, ::step].flatten(1).float()
    low, high = values.quantile(torch.tensor(_PERCENTILES) / 100, dim=1)
    is_flat = low == high  # as in a scan that is nearly all background
    low, high = low.where(~is_flat, values.amin(1)), high.where(~is_flat, values.amax(1))
    return low, high.maximum(low + 1)


def description(channels: int) -> str:
    """Say what `stretched` does to an image of this many bands."""
    bands = {1: "Stretched", 2: "Band 1, stretched"}.get(channels, "Bands 1-3 as RGB, stretched")
    return f"{bands} from percentile {_PERCENTILES[0]} to {_PERCENTILES[1]}"


def _shown(pixels: Tensor) -> Tensor:
    return pixels[: 3 if len(pixels) >= 3 else 1]
