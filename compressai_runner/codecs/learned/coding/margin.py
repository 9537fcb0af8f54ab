"""Keeps the decisions of a float64 coder clear of the errors in which two machines differ.

A decoder goes wrong only if it puts a value on the other side of a boundary than the encoder did:
a scale between two coding tables, or a number between two integers. Both sides move all boundaries
by the same tiny amount, which the file states as its `shift`. The encoder takes the first shift
that leaves every value at least `MARGIN` from its boundary.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.support.patching import patched

# These two are part of the file format. docs/benchmarks.md has the measurements behind them.
#: Relative for a scale, and absolute for a value that is rounded.
MARGIN = 1e-10
#: How far each shift moves the boundaries. Shift 0 moves them once, since values that a model has
#: clamped, or computed in float32, often lie right on one.
STEP = 1e-8


class Margin:
    """Moves the boundaries and, for an encoder, notes whether a value came too close to one.

    If `record` is a list, it gets each tensor on which a decision was made.
    """

    def __init__(self, shift: int, watching: bool, record: list[Tensor] | None = None) -> None:
        self._offset, self._watching, self._record = (shift + 1) * STEP, watching, record
        self.is_kept = True

    def round(self, values: Tensor) -> Tensor:
        """Round to integers, at the moved boundaries."""
        shifted = values + self._offset
        rounded = shifted.round()
        if self._watching and ((shifted - rounded).abs_() > 0.5 - MARGIN).any():
            self.is_kept = False
        if self._record is not None:
            self._record.append(values.flatten().cpu().clone())
        return rounded

    @contextlib.contextmanager
    def on_tables(self, model: nn.Module) -> Iterator[None]:
        """Make each `build_indexes` of the model use the moved boundaries inside the block."""
        with contextlib.ExitStack() as undo:
            for module in model.modules():
                if callable(build := getattr(module, "build_indexes", None)):
                    moved = functools.partial(self._indexes, build)
                    undo.enter_context(patched(module, "build_indexes", moved))
            yield

    def _indexes(self, build: Callable[..., Any], scales: Any, *args: Any, **kwargs: Any) -> Any:
        """Ask the model's own function, so that this needs to know nothing of its tables."""
        if not (isinstance(scales, Tensor) and scales.is_floating_point()):
            return build(scales, *args, **kwargs)
        if self._record is not None:
            # The logarithm's difference is the relative one. No table is for a scale this small.
            self._record.append(scales.flatten().abs().clamp(min=0.01).log().cpu())
        factor = 1 - self._offset
        if not self._watching:
            return build(scales * factor, *args, **kwargs)
        low, high = (build(scales * (factor + m), *args, **kwargs) for m in (-MARGIN, MARGIN))
        self.is_kept &= torch.equal(low, high)
        return low
