"""Runs a function of tensors as a recorded graph, whenever that gives what Python would."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from compressai_runner.core.watch import Watch
from compressai_runner.support import rng
from compressai_runner.support.console import say
from compressai_runner.support.errors import describe, is_out_of_memory

# The first call compiles and makes state, the second packs SOAP's, and the last is examined.
REHEARSALS = 3
# A recording that is dropped sooner has cost more than it saved.
_WORTHWHILE_REPLAYS = 20
_MAX_WASTED_IN_A_ROW = 5


class Replayed:
    """Every call does the work exactly once: a rehearsal is a real step.

    `roots` gives the objects that the function reads, `settings` any other values that it depends
    on, and `obstacle` a reason not to record. When they change, the function is recorded anew.
    """

    def __init__(
        self,
        what: str,
        function: Callable[..., Any],
        graphs: Any,
        roots: Callable[[], Mapping[str, Any]],
        settings: Callable[[], dict[str, Any]],
        obstacle: Callable[[], str | None],
    ) -> None:
        self.what = what
        self.function = function
        self.graphs = graphs
        self._roots, self._settings, self._obstacle = roots, settings, obstacle
        #: Calls that the current recording has served.
        self.replays = 0
        self._rehearsals = self._wasted = 0
        self._replay: Callable[[], None] | None = None
        self._watch: Watch | None = None
        self._key: dict[str, Any] = {}
        self._inputs: Any = None
        self._outputs: Any = None

    def __call__(self, *inputs: Any) -> Any:
        if self._watch and (change := self._change(self._watch, inputs)):
            self._start_over(change)
        if self._rehearsals == REHEARSALS and self._replay is None:
            self._record(inputs)
        if self.graphs is None:
            return self.function(*inputs)
        if self._replay is None:
            last = self._rehearsals == REHEARSALS - 1
            return self._examine(inputs) if last else self._rehearse(inputs)
        for kept, given in zip(_tensors(self._inputs), _tensors(inputs), strict=True):
            kept.copy_(given)
        self._replay()
        self.replays += 1
        return tree_map_only(Tensor, torch.clone, self._outputs)  # the next replay overwrites them

    def _key_of(self, inputs: Any) -> dict[str, Any]:
        leaves, structure = tree_flatten(inputs)
        forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
        return {"the batch's size or labels": (structure, forms), **self._settings()}

    def _change(self, watch: Watch, inputs: Any) -> str | None:
        key = self._key_of(inputs)
        return next((name for name in key if key[name] != self._key[name]), None) or watch.change()

    def _rehearse(self, inputs: Any) -> Any:
        with self.graphs.rehearsing():
            outputs = self.function(*inputs)
        self._rehearsals += 1
        return outputs

    def _examine(self, inputs: Any) -> Any:
        """The last rehearsal. A failed capture can harm CUDA's state, so find its causes here."""
        watch, self._key = Watch(self._roots()), self._key_of(inputs)
        draws = rng.host_fingerprint(self.graphs.device)
        with self.graphs.noting_waits() as waits:
            outputs = self._rehearse(inputs)
        self._watch = watch
        if reason := self._obstacle():
            self._give_up(reason)
        elif draws != rng.host_fingerprint(self.graphs.device):
            self._give_up("it draws random numbers on the host")
        elif change := self._change(watch, inputs):
            self._start_over(change)
        elif waits:
            self._give_up(f"it waits for the GPU at {waits[0]}")
        return outputs

    def _record(self, inputs: Any) -> None:
        self._inputs = kept = tree_map_only(Tensor, torch.clone, inputs)
        try:
            self._outputs, self._replay = self.graphs.capture(lambda: self.function(*kept))
        except Exception as error:
            self._give_up(
                "it needs too much memory" if is_out_of_memory(error) else describe(error)
            )

    def _start_over(self, change: str) -> None:
        self._wasted = self._wasted + 1 if self.replays < _WORTHWHILE_REPLAYS else 0
        self._forget()
        if self._wasted == _MAX_WASTED_IN_A_ROW:
            self._give_up(f"{change} keeps changing")

    def _give_up(self, reason: str) -> None:
        say(f"engine: no CUDA graph for {self.what}: {reason}")
        self.graphs = None
        self._forget()

    def _forget(self) -> None:
        self._replay = self._watch = self._inputs = self._outputs = None
        self.replays = self._rehearsals = 0


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]
