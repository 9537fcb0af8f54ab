"""The transforms of `lapped-dct`: a DCT on blocks of 16x16, and a filter across their edges.

This is the time-domain lapped transform of Tran, Liang and Tu (2003). The filter lets each block's
basis functions fade out in its neighbours, so there is no blocking. The DCT stays fixed.
"""

import math

import torch
from torch import Tensor, nn

BLOCK = 16
COLOURS = 3
_HALF = BLOCK // 2
# Stored weights depend on these three. The first ranks a colour difference's frequency as 2.5 or
# 3.5 times that of brightness, in squares that are whole, so that the order is the same everywhere.
_COLOUR_COSTS = (4, 25, 49)
# Above 1, the filter is not orthogonal, and its inverse gives smoother basis functions.
_SMOOTHING = 1.4
# The filter changes by this share of its parameter, so that it suits the others' learning rate.
_FILTER_PACE = 0.1


def dct(size: int, *, is_type_4: bool = False) -> Tensor:
    """Return the orthonormal DCT-II or DCT-IV in float64, with a row for each frequency."""
    steps = torch.arange(size, dtype=torch.float64)
    frequencies = steps + 0.5 if is_type_4 else steps
    matrix = torch.cos(math.pi / size * frequencies[:, None] * (steps + 0.5))
    return matrix / matrix.norm(dim=1, keepdim=True)


def lowest_frequencies(count: int, colours: int = COLOURS) -> tuple[Tensor, Tensor]:
    """Return where the `count` lowest of a block's coefficients are, and their frequencies.

    A place is an index into (colour, row, column). The first `colours` are the block's mean.
    """
    squares = torch.arange(BLOCK) ** 2
    costs = torch.tensor(_COLOUR_COSTS if colours == COLOURS else [_COLOUR_COSTS[0]] * colours)
    costs = costs[:, None, None] * (squares[:, None] + squares)
    costs, places = costs.flatten().sort(stable=True)
    return places[:count], (costs[:count] / _COLOUR_COSTS[0]).sqrt()


def _edge_filter() -> Tensor:
    """Return the matrix for the 16 pixels around an edge, which changes only their odd part."""
    same = torch.eye(_HALF, dtype=torch.float64)
    mirror, stretch = same.flip(0), same.clone()
    stretch[0, 0] = _SMOOTHING
    butterfly = torch.cat([torch.cat([same, mirror], 1), torch.cat([mirror, -same], 1)])
    odd = mirror @ dct(_HALF).T @ stretch @ dct(_HALF, is_type_4=True) @ mirror
    return butterfly @ torch.block_diag(same, odd) @ butterfly / 2


class _Lapped(nn.Module):
    """Holds what both directions need. The fixed matrices are left out of the state dict."""

    places: Tensor
    colour_dct: Tensor
    block_dct: Tensor
    first_filter: Tensor

    def __init__(self, channels: int, colours: int, first_filter: Tensor) -> None:
        super().__init__()
        self.register_buffer("places", lowest_frequencies(channels, colours)[0], persistent=False)
        fixed = {"colour_dct": dct(colours), "block_dct": dct(BLOCK), "first_filter": first_filter}
        for name, matrix in fixed.items():
            self.register_buffer(name, matrix.float().contiguous(), persistent=False)
        self.filter_change = nn.Parameter(torch.zeros(BLOCK, BLOCK))
        # The DCT suits RGB. How other bands are related has to be learned.
        change = None if colours == COLOURS else nn.Parameter(torch.zeros(colours, colours))
        self.colour_change = change

    def _colours(self) -> Tensor:
        change = self.colour_change
        return self.colour_dct if change is None else self.colour_dct + change

    def _across_edges(self, x: Tensor) -> Tensor:
        """Filter across the edges between blocks, along the rows and then along the columns."""
        matrix = self.first_filter + _FILTER_PACE * self.filter_change
        for _ in range(2):
            edges = x.shape[-1] // BLOCK - 1
            first, inner, last = x.split([_HALF, edges * BLOCK, _HALF], dim=-1)
            inner = inner.unflatten(-1, (edges, BLOCK)) @ matrix.T
            x = torch.cat([first, inner.flatten(-2), last], dim=-1).mT
        return x


class Analysis(_Lapped):
    """Turns an image into the lowest `channels` coefficients of each of its blocks."""

    def __init__(self, channels: int, colours: int = COLOURS) -> None:
        super().__init__(channels, colours, _edge_filter())

    def forward(self, x: Tensor) -> Tensor:
        x = self._across_edges(torch.einsum("dc,nchw->ndhw", self._colours(), x - 0.5))
        blocks = x.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK))
        every = torch.einsum("ui,nchiwj,vj->ncuvhw", self.block_dct, blocks, self.block_dct)
        return every.flatten(1, 3).index_select(1, self.places)


class Synthesis(_Lapped):
    """Turns coefficients back into an image. It starts as the inverse of `Analysis`."""

    def __init__(self, channels: int, colours: int = COLOURS) -> None:
        super().__init__(channels, colours, _edge_filter().inverse())
        self.log_weights = nn.Parameter(torch.zeros(channels))

    def forward(self, y: Tensor) -> Tensor:
        every = y.new_zeros(len(y), len(self.colour_dct) * BLOCK**2, *y.shape[2:])
        every = every.index_copy(1, self.places, y * self.log_weights.exp()[:, None, None])
        every = every.unflatten(1, (-1, BLOCK, BLOCK))
        blocks = torch.einsum("ui,ncuvhw,vj->nchiwj", self.block_dct, every, self.block_dct)
        x = self._across_edges(blocks.flatten(4).flatten(2, 3))
        return torch.einsum("dc,ndhw->nchw", self._colours(), x).contiguous() + 0.5
