"""Designs the linear codec that a path can hold: a lapped KLT at each of its resolutions.

Between two layers, the channels hold the leading principal components of blocks of pixels. The
blocks overlap by the pre- and post-filter of Tran, Liang and Tu, "Lapped transform via time-domain
pre- and post-filtering" (2003), if the layers' kernels are wide enough for that.
"""

import itertools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compressai_runner.models.linear_start.path import Layer, Path, UnsuitedError

# An odd step, so that the blocks that are sampled lie at every phase of any grid in the pictures.
_SAMPLING_STEP = 11
# The least variance of a component, as a share of the largest.
_FLOOR = 1e-9


@dataclass
class Filters:
    """What each channel of a tensor stands for, as (channels, bands, side, side) of pixels."""

    #: A channel's value is the product of the picture with `analysis`. It adds `synthesis` to it.
    analysis: Tensor
    synthesis: Tensor
    #: The pixels from one position to the next. A filter may be wider, by the same on both sides.
    scale: int
    #: Each channel's standard deviation, which is 0 for a channel that is not used.
    spread: Tensor


def _tiled(filters: Tensor, step: int, factor: int) -> Tensor:
    """Return the filters of a tensor's `pixel_unshuffle`, whose positions were `step` apart."""
    far = step * (factor - 1)
    places = itertools.product(range(0, far + 1, step), repeat=2)
    moved = [F.pad(filters, (left, far - left, top, far - top)) for top, left in places]
    return torch.stack(moved, 1).flatten(0, 1)


def design(path: Path, pictures: Tensor) -> list[Filters]:
    """Return the filters of the picture, of each layer's output, and so of `x_hat`.

    `pictures` are samples of the first layer's input as pixels, less their mean.
    """
    bands = pictures.shape[1]
    links = [_link(layer, following) for layer, following in itertools.pairwise(path.layers)]
    steps = itertools.pairwise([1, *(scale for scale, _ in links), 1])
    is_lapped = all(
        _sees_around(each) for each, (a, b) in zip(path.layers, steps, strict=True) if a != b
    )
    basis = torch.eye(bands).view(bands, bands, 1, 1)
    found = [pixels := Filters(basis, basis, 1, pictures.std((0, 2, 3)))]
    for layer, (scale, channels) in zip(path.layers, links, strict=False):
        lapping = _lapping(scale, is_lapped)
        if layer in path.analysis:
            blocks = _tiled(basis, basis.shape[2], scale // basis.shape[2])
            sources = _components(blocks, pictures, lapping[0])
        room = channels - (layer.knee is not None)  # a rectifier needs a constant channel
        basis, spread = _leading(sources, scale, room)
        if layer is path.analysis[-1]:
            sources = basis * spread[:, None, None, None]
        unused = channels - len(basis)
        whole = F.pad(basis, (0, 0, 0, 0, 0, 0, 0, unused))
        analysis, synthesis = (each.T @ whole @ each for each in lapping)
        found.append(Filters(analysis, synthesis, scale, F.pad(spread, (0, unused))))
    return [*found, pixels]


def _link(layer: Layer, following: Layer) -> tuple[int, int]:
    """Return the scale and the channels between two layers: on the finer side of any shuffle."""
    sides = (layer.scales[1], layer.channels[1]), (following.scales[0], following.channels[0])
    (scale, channels), (coarser, more) = sorted(sides)
    if more * scale**2 != channels * coarser**2 or scale < 1:
        raise UnsuitedError(f"{following.name} does not take just what {layer.name} gives")
    return scale, channels


def _sees_around(layer: Layer) -> bool:
    """Return whether a layer's kernel reaches past its block on every side."""
    conv = layer.module
    return 0 < layer.padding < conv.kernel_size[0] - conv.stride[0]


def _lapping(side: int, is_lapped: bool) -> tuple[Tensor, Tensor]:
    """Return the matrices that widen a block's basis functions, for analysis and for synthesis."""
    if not (reach := side // 4 * is_lapped):
        return torch.eye(side), torch.eye(side)
    index, eye = torch.arange(reach), torch.eye(reach)
    dct2, dct4 = (
        torch.cos(math.pi * (index[:, None] + shift) * (index + 0.5) / reach) for shift in (0, 0.5)
    )
    # The first row of `dct2` is root 2 times too long, which makes the synthesis filters smooth.
    mixing = (2 / reach * dct2.T @ dct4).flip(0, 1)
    butterfly = torch.cat([torch.cat([eye, eye.flip(0)], 1), torch.cat([eye.flip(0), -eye], 1)])
    border = butterfly @ torch.block_diag(eye, mixing) @ butterfly / 2
    before = torch.block_diag(border, torch.eye(side - 2 * reach), border)
    return before[reach:-reach], before.inverse().T[reach:-reach]


def _components(blocks: Tensor, pictures: Tensor, lapping: Tensor) -> Tensor:
    """Return the principal components within a basis, each times its standard deviation."""
    filters = lapping.T @ blocks @ lapping
    covariance = torch.zeros(len(blocks), len(blocks), dtype=torch.float64)
    for flips in ((), (2,), (3,), (2, 3)):
        values = F.conv2d(pictures, filters.flip(flips), stride=_SAMPLING_STEP)
        rows = values.transpose(0, 1).flatten(1).double()
        covariance += rows @ rows.T / (4 * rows.shape[1])
    variances, vectors = torch.linalg.eigh(covariance)
    if not variances[-1] > 0:
        raise UnsuitedError("the first training images are blank")
    vectors *= variances.clamp(min=_FLOOR * float(variances[-1])).sqrt()
    return (vectors.T.float() @ blocks.flatten(1)).view(blocks.shape)


def _leading(sources: Tensor, side: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the basis of blocks that holds the most of independent sources, and its spreads."""
    factor = sources.shape[2] // side
    blocks = sources.unfold(2, side, side).unfold(3, side, side).movedim(1, 3).flatten(0, 2)
    _, sizes, basis = torch.linalg.svd(blocks.flatten(1).double(), full_matrices=False)
    count = min(count, int((sizes > sizes[0] * _FLOOR**0.5 / 10).sum()))
    return basis[:count].float().view(count, -1, side, side), sizes[:count].float() / factor


def kernel_of(layer: Layer, given: Filters, wanted: Filters) -> Tensor:
    """Return the weight, as (outputs, inputs, size, size), that turns one tensor into the other."""
    inputs = _tiled(given.synthesis, given.scale, layer.scales[0] // given.scale)
    outputs = _tiled(wanted.analysis, wanted.scale, layer.scales[1] // wanted.scale)
    is_transposed = isinstance(layer.module, nn.ConvTranspose2d)
    coarse, fine = (inputs, outputs) if is_transposed else (outputs, inputs)
    step, block = sorted(layer.scales)
    # Tap t is the product of the coarse filter with the fine one that lies t - padding steps on.
    left = layer.padding * step + (fine.shape[2] - step) // 2 - (coarse.shape[2] - block) // 2
    right = (layer.module.kernel_size[0] - 1) * step + fine.shape[2] - coarse.shape[2] - left
    kernel = F.conv2d(F.pad(coarse, (left, right, left, right)), fine, stride=step)
    return kernel.transpose(0, 1) if is_transposed else kernel
