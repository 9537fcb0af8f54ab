"""Runs a loss on a batch, to see what passes through the model's modules."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from compressai_runner.support import rng


class _Enough(Exception):
    """Leaves a call whose rest is not needed."""


@dataclass(frozen=True)
class Trial:
    model: nn.Module
    #: Calls the model on a batch, and returns the loss.
    loss: Callable[[Any], Tensor]
    batch: Any

    def run(self) -> Tensor:
        """Return the loss. Each call draws the same noise, and the same level of rate."""
        with rng.preserved(next(self.model.parameters()).device):
            return self.loss(self.batch)

    def watch(self, modules: Iterable[nn.Module]) -> tuple[Tensor, dict[Any, Any], dict[Any, Any]]:
        """Return the loss, and each module's first input and output. Tensors are copies."""
        inputs: dict[Any, Any] = {}
        outputs: dict[Any, Any] = {}

        def note(module: nn.Module, args: Any, output: Any) -> None:
            if args and module not in inputs:
                inputs[module] = args[0].clone()
                outputs[module] = output.clone() if isinstance(output, Tensor) else output

        with contextlib.ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(note))
            return self.run(), inputs, outputs

    def until(self, module: nn.Module) -> tuple[Any, Any]:
        """Go only as far as the end of a module's call, and return its first input and output."""

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            raise _Enough(args[0], output)

        try:
            with module.register_forward_hook(leave):
                self.loss(self.batch)
        except _Enough as enough:
            return enough.args
        raise RuntimeError(f"the loss has not called {type(module).__name__} for this batch")
