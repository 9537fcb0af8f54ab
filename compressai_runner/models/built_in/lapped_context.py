"""The entropy model of `lapped-dct`, which codes the coefficients in passes from low to high.

A small network sums up the magnitudes that have been coded so far, and predicts from them the
scales of the next pass. So there is no side information, and no entropy bottleneck to train.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compressai.entropy_models import GaussianConditional
from torch import Tensor, nn

from compressai_runner.models.built_in.lapped_transform import COLOURS, lowest_frequencies

# Stored weights and files depend on these. After the block's mean, a band of channels starts at
# each of these numbers.
_BANDS = (12, 32, 72, 150)
# The blocks of each pass over a band, by their corner in a square of 2x2 blocks, in raster order.
_MEAN_COLOUR_PASSES, _CHECKERBOARD = ((0,), (3,), (1, 2)), ((0, 3), (1, 2))
_SCALE_PACE, _MAX_LOG_SCALE = 2, 5.5


class LaplaceConditional(GaussianConditional):
    """A Laplace distribution, whose mean magnitude is half its scale.

    Its tails suit DCT coefficients better than a Gaussian's. The half keeps the cost of a zero
    negligible at the lowest scale of CompressAI's table.
    """

    def __init__(self) -> None:
        super().__init__(None, tail_mass=1e-5)  # with less, the tables would grow needlessly long

    def _standardized_cumulative(self, inputs: Tensor) -> Tensor:
        tail = 0.5 * torch.exp(-2 * inputs.abs())
        return torch.where(inputs < 0, tail, 1 - tail)

    @staticmethod
    def _standardized_quantile(quantile: float) -> float:
        return math.log(2 * quantile) / 2  # CompressAI asks only for the lower tail


class Pass(NamedTuple):
    """What one pass codes: some channels, in the blocks where `mask` is true."""

    channels: slice
    mask: Tensor
    means: Tensor | float
    scales: Tensor


class Coded(NamedTuple):
    """Holds each coefficient's symbol, and the mean and the scale that it was coded with."""

    symbols: Tensor
    means: Tensor
    scales: Tensor


class Context(nn.Module):
    """Predicts each pass from those before it, through a state of `width` numbers a block."""

    def __init__(self, width: int, channels: int, colours: int = COLOURS) -> None:
        super().__init__()
        self.width = width
        starts = (colours, *(start * max(colours, COLOURS) // COLOURS for start in _BANDS))
        edges = [0, *(start for start in starts if start < channels), channels]
        self._bands = list(itertools.pairwise(edges))
        bands = [(start, end) for start, end in self._bands for _ in _passes_over(start)]
        self.read = nn.ModuleList(nn.Conv2d(end - start, width, 1) for start, end in bands[:-1])
        self.spread = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in bands[:-1])
        # The scales start at those of a typical photo, which fall with the frequency.
        log_scales = math.log(8) - 1.3 * lowest_frequencies(channels, colours)[1].log1p()
        self.predict = nn.ModuleList(
            _constant_layer(width, log_scales[start:end] / _SCALE_PACE) for start, end in bands
        )

    def forward(self, like: Tensor, code: Callable[[Pass], Tensor]) -> Coded:
        """Run the passes for latents with the batch, rows and columns of `like`.

        `code` returns a pass's symbols, for all blocks. Those outside its mask are ignored.
        """
        images, _, rows, columns = like.shape
        row, column = (torch.arange(side, device=like.device) % 2 for side in (rows, columns))
        corners = 2 * row[:, None] + column
        state = like.new_zeros(images, self.width, rows, columns)
        numbers, bands = iter(range(len(self.predict))), []
        for start, end in self._bands:
            band = Coded(*[like.new_zeros(images, end - start, rows, columns)] * 3)
            known = torch.zeros_like(corners, dtype=torch.bool)
            for chosen in _passes_over(start):
                number = next(numbers)
                mask = torch.stack([corners == corner for corner in chosen]).any(0)
                scales = (_SCALE_PACE * self.predict[number](state)).clamp(max=_MAX_LOG_SCALE).exp()
                means = 0.0 if start else _interpolated(band.symbols + band.means, known)
                symbols = code(Pass(slice(start, end), mask, means, scales))
                band = Coded(
                    symbols.where(mask, band.symbols),
                    band.means if start else torch.where(mask, means, band.means),
                    scales.where(mask, band.scales),
                )
                known = known | mask
                if number < len(self.read):
                    state = state + self.read[number](symbols.detach().abs().log1p()) * mask
                    state = state + self.spread[number](F.gelu(state))
            bands.append(band)
        return Coded(*(torch.cat(parts, dim=1) for parts in zip(*bands, strict=True)))


def _passes_over(start: int) -> tuple[tuple[int, ...], ...]:
    return _CHECKERBOARD if start else _MEAN_COLOUR_PASSES


def _constant_layer(width: int, output: Tensor) -> nn.Conv2d:
    layer = nn.Conv2d(width, len(output), 1)
    nn.init.zeros_(layer.weight)
    layer.bias = nn.Parameter(output)
    return layer


def _interpolated(values: Tensor, known: Tensor) -> Tensor:
    """Return the mean of each block's known neighbours, or 0. The unknown values must be 0."""
    total, count = (
        F.avg_pool2d(each, 3, stride=1, padding=1, divisor_override=1)
        for each in (values, known[None].to(values.dtype))
    )
    return total / count.clamp(min=1)
