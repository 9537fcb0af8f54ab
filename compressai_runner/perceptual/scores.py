"""Scores a decoded image by LPIPS or DISTS, within bounded memory whatever its size."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compressai_runner.perceptual.distances import MIN_SIDE, load_distance
from compressai_runner.support.extras import import_extra
from compressai_runner.support.tf32 import without_tf32

#: Images of more pixels than this are cut into tiles. A tile with its margins has as many.
MAX_WHOLE = 1_000_000
# A feature of the last layer sees up to 105 pixels beyond its own 16. Both are multiples of 16, so
# that a tile is pooled on the same grid as the whole image.
_TILE, _MARGIN = 768, 112
_STRIDES = (1, 2, 4, 8, 16)

_cached_distance = functools.cache(load_distance)


@contextlib.contextmanager
def in_float32(device: torch.device) -> Iterator[None]:
    """Compute without gradients, autocast or TF32, so that a score does not depend on a run's."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False), without_tf32():
        yield


def memory_for(area: int) -> int:
    """Return the bytes that `score` takes for so many pixels, beside the images and the network."""
    return 1500 * min(area, MAX_WHOLE)  # on a CPU, they took up to 1,200 for each pixel


def size_problem(name: str, width: int, height: int) -> str | None:
    """Say why an image of this size gets no LPIPS or DISTS, or return None if it gets one."""
    if min(width, height) < MIN_SIDE:
        return f"there is no {name.upper()} for a side under {MIN_SIDE} pixels"
    return None


def score(name: str, original: Tensor, decoded: Tensor, device: torch.device) -> float | None:
    """Compute LPIPS or DISTS at the images' full size. The network is kept for later calls.

    Args:
        name: `lpips` or `dists`.
        original: RGB pixels, uint8 of (3, height, width) on the CPU.
        decoded: The same of the decoded image.
        device: Where the network runs.

    Returns:
        The distance, or None if a side is shorter than `MIN_SIDE`.

    Raises:
        InputError: If the packages or the weights are missing.
    """
    if min(original.shape[1:]) < MIN_SIDE:
        return None
    network = _cached_distance(name, device).network
    in_tiles = _lpips_in_tiles if name == "lpips" else _dists_in_tiles
    with in_float32(device):
        return in_tiles(network, original, decoded, device)


def _as_batch(pixels: Tensor, device: torch.device) -> Tensor:
    # A CPU would copy any other layout before and after each convolution.
    layout = torch.channels_last if device.type == "cpu" else torch.contiguous_format
    return pixels[None].to(device).float().contiguous(memory_format=layout) / 255


def _layer_pairs(
    layers: Any, strides: tuple[int, ...], original: Tensor, decoded: Tensor, device: torch.device
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield a layer's index and its features of both images, for each tile and layer.

    A tile is computed with a margin, which is then cut off. So the tiles have each of the whole
    image's features once, and only the order of the sums differs.
    """
    height, width = original.shape[1:]
    tile = _TILE if height * width > MAX_WHOLE else max(height, width) + _MARGIN
    for corner in itertools.product(range(0, height, tile), range(0, width, tile)):
        window = [slice(max(0, start - _MARGIN), start + tile + _MARGIN) for start in corner]
        top, left = (min(start, _MARGIN) for start in corner)
        pair = [layers(_as_batch(x[:, window[0], window[1]], device)) for x in (original, decoded)]
        for index, stride in enumerate(strides):
            rows, columns = (slice(at // stride, (at + tile) // stride) for at in (top, left))
            # In strips, so that the callers' temporary tensors are small.
            strips = (each[index][..., rows, columns].split(32, dim=2) for each in pair)
            yield from ((index, x.clone(), y.clone()) for x, y in zip(*strips, strict=True))
        del pair, strips  # before the next tile's are computed


def _lpips_in_tiles(network: Any, original: Tensor, decoded: Tensor, device: torch.device) -> float:
    """Compute LPIPS from the library's layers and heads, with each layer's mean taken in tiles."""
    normalize = import_extra("perceptual", "lpips").normalize_tensor
    sums, counts = [0.0] * len(_STRIDES), [0] * len(_STRIDES)

    def layers(x: Tensor) -> Any:
        return network.net(network.scaling_layer(2 * x - 1))

    for index, x, y in _layer_pairs(layers, _STRIDES, original, decoded, device):
        if x.numel():  # pooling drops a last odd row or column, which may be all of a tile
            distances = network.lins[index]((normalize(x) - normalize(y)) ** 2)
            sums[index] += distances.sum(dtype=torch.float64)
            counts[index] += distances.numel()
    return float(sum(total / count for total, count in zip(sums, counts, strict=True)))


def _dists_in_tiles(network: Any, original: Tensor, decoded: Tensor, device: torch.device) -> float:
    """Compute DISTS from the library's layers and head, with each channel's moments from tiles."""
    strides = (1, *_STRIDES)  # its first layer is the image itself
    sums = [torch.zeros(4, channels, dtype=torch.float64) for channels in network.chns]
    counts = [0] * len(strides)
    for index, x, y in _layer_pairs(network.forward_once, strides, original, decoded, device):
        x, y = x[0].flatten(1).double(), y[0].flatten(1).double()
        sums[index] += torch.stack([term.sum(1) for term in (x, y, x * x + y * y, x * y)]).cpu()
        counts[index] += x.shape[1]
    means = [total / count for total, count in zip(sums, counts, strict=True)]
    x, y, squares, product = torch.cat(means, dim=1)
    texture = (2 * x * y + 1e-6) / (x**2 + y**2 + 1e-6)
    structure = (2 * (product - x * y) + 1e-6) / (squares - x**2 - y**2 + 1e-6)
    alpha, beta = (each.flatten().cpu().double() for each in (network.alpha, network.beta))
    return float(1 - (alpha @ texture + beta @ structure) / (alpha.sum() + beta.sum()))
