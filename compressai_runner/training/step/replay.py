"""Runs a function of tensors as a CUDA graph, as long as that matches calling the function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from compressai_runner.support import rng
from compressai_runner.support.console import say
from compressai_runner.support.errors import describe, is_out_of_memory
from compressai_runner.support.snapshot import Snapshot
from compressai_runner.training.step.distance import (
    REPLAY,
    Distance,
    Finding,
    Named,
    largest_error,
    relative_errors,
)
from compressai_runner.training.step.graph_guards import GraphGuards

# Calls before recording: one compiles and makes state, one packs SOAP's, and the last is examined.
REHEARSALS = 3
# Several replays are checked, since a value frozen in the graph may be right once by chance.
CHECKED_REPLAYS = 6
# A recording that is dropped sooner has cost more than it saved.
_WORTHWHILE_REPLAYS = 20
_MAX_WASTED_IN_A_ROW = 5


@dataclass(eq=False, repr=False)
class Replayed:
    """Calls a function by replaying a graph of it, once that has matched the function itself.

    Every call takes effect exactly once: rehearsals and checks are real steps.

    Args:
        what: The function, as messages name it.
        function: Takes and returns tensors, in tuples, lists or dicts.
        graphs: The `CudaGraphs` that record it. With None, it is only called.
        roots: Gives the objects that the function reads. If they change, it is recorded anew.
        settings: Gives any other values that it depends on, likewise.
        obstacle: Gives a reason not to record, if there is one.
        writes: Gives the tensors that it changes in place, beside those in `roots`.
    """

    what: str
    function: Callable[..., Any]
    graphs: Any
    roots: Callable[[], Mapping[str, Any]]
    settings: Callable[[], dict[str, Any]]
    obstacle: Callable[[], str | None]
    writes: Callable[[], Named]

    def __post_init__(self) -> None:
        #: How many times the latest recording has been replayed.
        self.replays = 0
        #: How far a replay lay from the function at the latest check, or why there is no graph.
        self.finding = Finding()
        self._rehearsals = self._wasted = 0
        self._replay: Any = None
        self._guards: Any = None
        self._key: dict[str, Any] = {}
        self._inputs: Any = None
        self._outputs: Any = None

    def __call__(self, *inputs: Any, recheck: bool = False) -> Any:
        """Return the function's result. `recheck` compares a replay with the function again."""
        if self._guards and (change := self._change(self._guards, inputs)):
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
        self.replays += 1
        if recheck or self.replays <= CHECKED_REPLAYS:
            return self._check(inputs)
        self._replay()
        return tree_map_only(Tensor, torch.clone, self._outputs)  # the next replay overwrites them

    def give_up(self, reason: str, distance: Distance | None = None) -> None:
        """Print why there is no graph, and call the function directly from here on."""
        say(f"engine: no CUDA graph for {self.what}: {reason}")
        self.graphs, self.finding, self.replays = None, Finding(reason, distance, REPLAY), 0
        self.release()

    def release(self) -> None:
        """Free the graph and its memory now. The garbage collector might do it during a capture."""
        self._replay = self._guards = self._inputs = self._outputs = None
        self._rehearsals = 0

    def _check(self, inputs: Any) -> Any:
        """Replay the graph, undo its effects, call the function for the real step, and compare.

        Python thus runs once, so whatever it draws or counts is as in a run without graphs.
        """
        named = self._changeable()
        names, tensors = [name for name, _ in named], [tensor.detach() for _, tensor in named]
        before: list[Tensor] = []
        draws = rng.get_state(self.graphs.device)

        def take_back() -> None:
            if before:
                torch._foreach_copy_(tensors, before)
            rng.set_state(draws, self.graphs.device)

        def changes() -> Named:
            return list(zip(names, torch._foreach_sub(tensors, before), strict=True))  # noqa: SLF001

        try:
            before += [tensor.clone() for tensor in tensors]
            self._replay()
            replayed = changes()
            take_back()
            with self.graphs.rehearsing():
                outputs = self.function(*inputs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            take_back()
            self.give_up("there is too little memory to check it")
        else:
            self._judge(outputs, relative_errors(replayed, changes()))
            return outputs
        return self.function(*inputs)

    def _changeable(self) -> Named:
        """List each tensor on the device that a call might change, without duplicates."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in [*self.writes(), *self._guards.tensors]:
            # An expanded tensor cannot be written to, and bool tensors cannot be subtracted.
            writable = not tensor.is_sparse and 0 not in tensor.stride() and tensor.numel()
            if writable and tensor.device == self.graphs.device and tensor.dtype != torch.bool:
                found.setdefault(id(tensor), (name, tensor))
        return list(found.values())

    def _judge(self, outputs: Any, layers: dict[str, float]) -> None:
        same_form = tree_flatten(outputs)[1] == tree_flatten(self._outputs)[1]
        loss = largest_error(*map(self._numbers, (self._outputs, outputs))) if same_form else 1.0
        distance = Distance(loss, layers)
        self.finding = Finding(None, distance, REPLAY)
        if excess := REPLAY.excess(distance, "a metric", "what it gives"):
            late = self.replays > CHECKED_REPLAYS
            self.give_up(
                f"in a replay, {excess}. It may read something that changes in Python"
                + (", and the steps since the last check may have had the old value" * late),
                distance,
            )

    def _numbers(self, outputs: Any) -> list[Tensor]:
        """Return the outputs as tensors, including Python numbers, which a replay never updates."""
        leaves = [x for x in tree_flatten(outputs)[0] if isinstance(x, Tensor | int | float)]
        return [torch.as_tensor(leaf).to(self.graphs.device) for leaf in leaves]

    def _key_of(self, inputs: Any) -> dict[str, Any]:
        leaves, structure = tree_flatten(inputs)
        forms = [(x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
        return {
            "the batch's size or labels": (structure, forms),
            "the random generator": self.graphs.generator_version,
            **self.settings(),
        }

    def _change(self, guards: GraphGuards, inputs: Any) -> str | None:
        key = self._key_of(inputs)
        return next((name for name in key if key[name] != self._key[name]), None) or guards.change()

    def _rehearse(self, inputs: Any) -> Any:
        with self.graphs.rehearsing():
            outputs = self.function(*inputs)
        self._rehearsals += 1
        return outputs

    def _examine(self, inputs: Any) -> Any:
        """Run the last rehearsal, and look for anything that would make a capture fail.

        It is better found here, since a failed capture can harm CUDA's state.
        """
        guards, self._key = GraphGuards(self.roots()), self._key_of(inputs)
        draws = rng.host_fingerprint(self.graphs.device)
        with self.graphs.noting_waits() as waits:
            outputs = self._rehearse(inputs)
        self._guards = guards
        if reason := self.obstacle():
            self.give_up(reason)
        elif draws != rng.host_fingerprint(self.graphs.device):
            self.give_up("it draws random numbers on the host")
        elif change := self._change(guards, inputs):
            self._start_over(change)
        elif waits:
            self.give_up(f"it waits for the GPU at {waits[0]}")
        return outputs

    def _record(self, inputs: Any) -> None:
        """Capture the graph, and undo what the function's Python changed, since no step ran."""
        self._inputs = kept = tree_map_only(Tensor, torch.clone, inputs)
        snapshot, reason = Snapshot(self.roots().values()), None
        try:
            self._outputs, self._replay = self.graphs.capture(lambda: self.function(*kept))
        except Exception as error:
            reason = "it needs too much memory" if is_out_of_memory(error) else describe(error)
        snapshot.restore()
        if snapshot.drawn_from:
            reason = f"it draws from `{snapshot.drawn_from[0]}`, which a replay would not do"
        if reason:
            self.give_up(reason)

    def _start_over(self, change: str) -> None:
        self._wasted = self._wasted + 1 if self.replays < _WORTHWHILE_REPLAYS else 0
        self.replays = 0
        self.release()
        if self._wasted == _MAX_WASTED_IN_A_ROW:
            self.give_up(f"{change} keeps changing")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor)]
