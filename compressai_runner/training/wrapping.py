"""Sends the training steps' calls of a model through the wrapper that a user's engine gives it.

The model itself stays in place. So tasks and callbacks still reach its attributes, checkpoints keep
their keys, and validation, in which ranks have unequal numbers of batches, never meets the wrapper.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from compressai_runner.support.patching import patched
from compressai_runner.training.engine import Engine

# What `Module.__call__` runs if it is set. `Module.compile` replaces a call in the same way.
_CALL = "_compiled_call_impl"


def wrappers_of(engine: Engine, models: Mapping[str, nn.Module]) -> dict[nn.Module, nn.Module]:
    """Return the engine's wrapper of each model that has one and trains."""
    trained = {n: m for n, m in models.items() if any(p.requires_grad for p in m.parameters())}
    wrappers = {model: engine.wrap(model, name) for name, model in trained.items()}
    return {model: wrapper for model, wrapper in wrappers.items() if wrapper is not model}


@contextlib.contextmanager
def called_through(wrappers: Mapping[nn.Module, nn.Module]) -> Iterator[None]:
    """Inside the block, make a call of each model call its wrapper, which then calls the model."""
    with contextlib.ExitStack() as stack:
        for model, wrapper in wrappers.items():
            stack.enter_context(patched(model, _CALL, _detour(model, wrapper)))
        yield


def as_one_call(model: nn.Module, function: Callable[[Any], Any], batch: Any) -> Any:
    """Run a function as the model's `forward`. Its wrapper would not see its other methods."""
    with contextlib.ExitStack() as undo:

        def forward(given: Any) -> Any:
            undo.close()  # those methods may call the real one
            return function(given)

        undo.enter_context(patched(model, "forward", forward))
        return model(batch)


def _detour(model: nn.Module, wrapper: nn.Module) -> Any:
    direct = getattr(model, _CALL)

    def call(*args: Any, **kwargs: Any) -> Any:
        with patched(model, _CALL, direct):
            return wrapper(*args, **kwargs)

    return call
