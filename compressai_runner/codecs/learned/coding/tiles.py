"""Runs a model's transforms on a large image in overlapping tiles, to bound their memory.

A convolutional transform gives the same result in tiles if they overlap by as far as it sees. A
trial finds that overlap. A transform that sees the whole image fails the trial, and is not tiled.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressai_runner.codecs.learned.coding.transforms import Transform, wrapped
from compressai_runner.support.errors import is_out_of_memory

#: Up to this many padded pixels an image is whole, so that test sets get CompressAI's very numbers.
MAX_WHOLE = 5_000_000
# All lengths here are in the image's pixels.
TILE, _OVERLAPS = 768, (64, 128, 192, 256, 384)
# The largest difference that counts as rounding, as a share of the output's root mean square.
_TOLERANCE = 1e-4


class Tiles:
    """Finds each transform's overlap, and then runs it in tiles.

    Args:
        transforms: Those to try.
        forward: Runs the model on a small square image.
        side: That image's side.
        multiple: What the model needs an image's sides to be multiples of.
    """

    def __init__(
        self, transforms: Sequence[Transform], forward: Callable[[], Any], side: int, multiple: int
    ) -> None:
        self._unit = math.lcm(64, multiple)
        self._overlaps: dict[Transform, int] = {}
        self._forms: dict[Transform, str] = {}
        calls: dict[Transform, Any] = {}

        def note(transform: Transform, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            calls[transform] = run, args, kwargs
            return run(*args, **kwargs)

        with wrapped(transforms, note):
            forward()
        for transform, (run, args, kwargs) in calls.items():
            if overlap := self._find_overlap(transform, side, run, args, kwargs):
                self._overlaps[transform] = overlap
                self._forms[transform] = _form(side // args[0].shape[-2], args[1:], kwargs)
        #: The transforms that passed the trial.
        self.transforms = list(self._overlaps)
        syntheses = [each for each in self.transforms if each.is_synthesis]
        latents = (args[0].numel() for of, (_, args, _) in calls.items() if of in syntheses)
        #: The latents for each pixel, which are held for the whole image.
        self.latents = sum(latents) / side**2
        #: The most pixels in one tile.
        self.area = (TILE + self._unit + 2 * max(self._overlaps.values(), default=0)) ** 2

    @contextlib.contextmanager
    def running(self, height: int) -> Iterator[None]:
        """Tile the transforms inside the block, for a padded image of this height."""

        def tile(of: Transform, run: Callable[..., Any], x: Tensor, *args: Any, **kw: Any) -> Any:
            step, overlap = height // x.shape[-2], self._overlaps[of]
            # A further input that grows with the image, such as a map, would have to be cut too.
            if _form(step, args, kw) != self._forms[of]:
                return run(x, *args, **kw)
            return self._tiled(lambda piece: run(piece, *args, **kw), x, step, overlap, TILE)

        with wrapped(self.transforms, tile):
            yield

    def _find_overlap(
        self, of: Transform, side: int, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> int | None:
        """Return the least overlap with which four tiles give what the whole trial input gives."""

        def apply(x: Tensor) -> Tensor:
            return run(x, *args[1:], **kwargs)

        for overlap in sorted({_whole_units(each, self._unit) for each in _OVERLAPS}):
            half = overlap + self._unit
            try:
                step = side // args[0].shape[-2]
                x = _uneven_noise(args[0], 2 * half // step, of.is_synthesis)
                whole, tiled = apply(x.clone()), self._tiled(apply, x, step, overlap, half)
                if (tiled - whole).abs().max() < _TOLERANCE * whole.square().mean().sqrt():
                    return overlap
            except Exception as error:  # it takes no such size, or no single 4-D tensor
                if is_out_of_memory(error):
                    raise
        return None

    def _tiled(
        self, run: Callable[[Tensor], Tensor], x: Tensor, step: int, overlap: int, tile: int
    ) -> Tensor:
        """Apply `run` to `x` in tiles. One element of `x` stands for `step` pixels each way."""
        _, _, height, width = x.shape
        output, sizes = None, (overlap, tile, self._unit)
        for top, bottom, first_row, end_row in spans(height * step, *sizes):
            for left, right, first_column, end_column in spans(width * step, *sizes):
                piece = x[..., top // step : bottom // step, left // step : right // step]
                piece = run(piece.clone())  # which may work in place
                scale = (bottom - top) // piece.shape[-2]
                if output is None:
                    size = height * step // scale, width * step // scale
                    output = piece.new_empty(*piece.shape[:2], *size)
                rows = _slices(first_row, end_row, top, scale)
                columns = _slices(first_column, end_column, left, scale)
                output[..., rows[0], columns[0]] = piece[..., rows[1], columns[1]]
        assert output is not None
        return output


def spans(length: int, overlap: int, tile: int, unit: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the start and end of each tile along a side, and those of the part that is kept."""
    count = math.ceil(length / tile)
    cuts = sorted({min(_whole_units(length * n / count, unit), length) for n in range(count + 1)})
    for start, end in itertools.pairwise(cuts):
        yield max(start - overlap, 0), min(end + overlap, length), start, end


def _whole_units(length: float, unit: int) -> int:
    return math.ceil(length / unit) * unit


def _form(step: int, *arguments: Any) -> str:
    """Describe a call but for its main input: that input's scale, and the others' shapes."""
    return repr((step, tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), arguments)))


def _slices(start: int, end: int, origin: int, scale: int) -> tuple[slice, slice]:
    """Return where a span of pixels lies in the whole output, and in that of its tile."""
    in_tile = slice((start - origin) // scale, (end - origin) // scale)
    return slice(start // scale, end // scale), in_tile


def _uneven_noise(example: Tensor, side: int, as_latents: bool) -> Tensor:
    """Return noise that grows towards one corner, so that no tile has the whole's statistics."""
    noise = torch.rand(*example.shape[:2], side, side, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(0.2, 1, side)
    return ((8 * noise - 4 if as_latents else noise) * ramp * ramp[:, None]).to(example.device)
