"""Callbacks that share out a step's time and its multiplications among the top-level modules."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from compressai_runner.models.complexity import Cost
from compressai_runner.support.patching import patched

REST, UPDATE = "the loss and the rest", "the update"

#: Takes a part's name and its inputs, and yields a list that is to receive its outputs.
Around = Callable[[str, Any], AbstractContextManager[list[Any]]]


@contextlib.contextmanager
def _around_parts(models: Mapping[str, nn.Module], around: Around) -> Iterator[None]:
    """Run each call of a top-level module, or of anything that it holds, inside `around`.

    A list of layers is never called itself. Calls inside such a call belong to the outer one.
    """
    names: dict[nn.Module, str] = {}
    for key, model in models.items():
        for name, child in model.named_children():
            label = name if key == "model" else f"{key}.{name}"
            names = dict.fromkeys(child.modules(), label) | names
    calls: list[tuple[contextlib.ExitStack, list[Any]]] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        stack = contextlib.ExitStack()
        outputs = [] if calls else stack.enter_context(around(names[module], (args, kwargs)))
        calls.append((stack, outputs))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        stack, outputs = calls.pop()
        outputs.append(output)
        stack.close()

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


class Multiplications:
    """Counts each part's multiply-accumulates in one forward pass of the first batch."""

    def __init__(self) -> None:
        self.macs: dict[str, int] = {}

    @contextlib.contextmanager
    def batch_context(self, runner: Any) -> Iterator[None]:
        if not self.macs:
            counting = _around_parts(runner.models, self._counted)
            with runner.engine.autocast(), Cost() as self._cost, counting:
                runner.task.loss(runner.batch)
            self.macs[REST] = self._cost.macs - sum(self.macs.values())
        yield

    @contextlib.contextmanager
    def _counted(self, name: str, inputs: Any) -> Iterator[list[Any]]:
        before = self._cost.macs
        yield []
        self.macs[name] = self.macs.get(name, 0) + self._cost.macs - before


class PartTimes:
    """Times each part's forward and backward pass, and the update, in all steps but the first."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._steps, self._since = -1, 0.0
        #: The part to which time is being charged. None stops the clock.
        self._running: str | None = None
        self._seen: set[Any] = set()

    def milliseconds(self) -> dict[str, float]:
        """Return each part's mean time in a step."""
        return {name: 1000 * seconds / self._steps for name, seconds in self._seconds.items()}

    def after_step(self) -> None:
        self._steps += 1

    @contextlib.contextmanager
    def batch_context(self, runner: Any) -> Iterator[None]:
        if self._steps < 0:  # it has the check of the speed-ups
            yield
            return
        self._device, apply = runner.engine.device, runner.updater.apply
        with (
            contextlib.ExitStack() as self._hooks,
            _around_parts(runner.models, self._forward),
            patched(runner.updater, "apply", self._charged_to(UPDATE)(apply)),
            self._charged_to(REST),
        ):
            yield
        self._seen.clear()

    def _switch(self, name: str | None) -> None:
        if name != self._running:
            torch.get_device_module(self._device).synchronize(self._device)
            now = time.perf_counter()
            if self._running:
                self._seconds[self._running] += now - self._since
            self._running, self._since = name, now

    @contextlib.contextmanager
    def _charged_to(self, name: str | None) -> Iterator[None]:
        before = self._running
        self._switch(name)
        yield
        self._switch(before)

    @contextlib.contextmanager
    def _forward(self, name: str, inputs: Any) -> Iterator[list[Any]]:
        outputs: list[Any] = []
        with self._charged_to(None):
            self._claim(inputs, REST)
            with self._charged_to(name):
                yield outputs
            self._claim(outputs, name)

    def _claim(self, tensors: Any, name: str) -> None:
        """Charge a part for the backward pass from these tensors, as far as no other has it."""
        waiting = [each.grad_fn for each in tree_leaves(tensors) if isinstance(each, Tensor)]
        while waiting:
            if (node := waiting.pop()) is not None and node not in self._seen:
                self._seen.add(node)
                self._hooks.enter_context(node.register_prehook(lambda _: self._switch(name)))
                waiting += [earlier for earlier, _ in node.next_functions]
