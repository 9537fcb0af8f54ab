"""Runs a model in float64, all but its transforms, without changing it.

Two machines sum in different orders. In float32 that moves a few scales of an image to another
coding table, and the decoder loses its way. In float64 the errors are half a billion times smaller.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_map_only

from compressai_runner.codecs.learned.transforms import Transform, wrapped

_aten = torch.ops.aten


class Float64:
    """Holds the float64 copies of a model's weights, which are made at their first use."""

    def __init__(self, model: nn.Module, transforms: Sequence[Transform]) -> None:
        self._transforms = transforms
        inside = {module for transform in transforms for module in transform.modules()}
        self._modules = [module for module in model.modules() if module not in inside]
        self._copies: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def running(self, rounding: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Compute in float64 inside the block, with `rounding` in place of `torch.round`."""
        mode = _Promoting(rounding)
        with contextlib.ExitStack() as undo:
            for module in self._modules:
                undo.enter_context(self._widened(module))
            undo.enter_context(wrapped(self._transforms, mode.exempt))
            undo.enter_context(mode)
            yield

    @contextlib.contextmanager
    def _widened(self, module: nn.Module) -> Iterator[None]:
        """Swap in the copies. Afterwards, also drop any float64 tensor that the module cached."""
        attributes = vars(module)
        before = dict(attributes)
        for group in ("_parameters", "_buffers"):
            if isinstance(tensors := before[group], dict):  # a scripted module's are promoted
                attributes[group] = {name: self._copy(each) for name, each in tensors.items()}
        try:
            yield
        finally:
            attributes.update(before)
            for name in attributes.keys() - before.keys():
                del attributes[name]

    def _copy(self, tensor: Any) -> Any:
        if not _is_narrow(tensor):
            return tensor
        if tensor not in self._copies:
            wide = tensor.detach().double()
            self._copies[tensor] = nn.Parameter(wide, False) if tensor.requires_grad else wide
        return self._copies[tensor]


def without_promoting() -> contextlib.AbstractContextManager[Any]:
    """Return a context for code that keeps its inputs' dtype and decides nothing by rounding.

    It then runs at full speed. Promoting costs 20 microseconds for each operation.
    """
    is_promoting = isinstance(_get_current_dispatch_mode(), _Promoting)
    return _pop_mode_temporarily() if is_promoting else contextlib.nullcontext()


class _Promoting(TorchDispatchMode):
    """Turns every float32 tensor that the thread makes or computes with into float64.

    Weights alone would not do: models write `torch.zeros(...)` and `.float()`, and CompressAI's do
    too. A change of torch's default dtype would miss the second, and reach other threads.
    """

    def __init__(self, rounding: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._rounding, self._is_on = rounding, True

    def exempt(self, transform: Transform, run: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Run a transform in float32. Its output is promoted when something computes with it."""
        was_on, self._is_on = self._is_on, False
        try:
            args, kw = tree_map_only(Tensor, _narrowed, (args, kw))
            output = run(*args, **kw)
        finally:
            self._is_on = was_on
        # Latents are widened now, since the model may write into them. A picture is too large.
        return output if transform.is_synthesis else tree_map_only(Tensor, _widened, output)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_on:
            return func(*args, **kwargs)
        if func is _aten.round.default and args[0].is_floating_point():
            return self._rounding(_widened(args[0]))
        if func is _aten.round_.default and args[0].is_floating_point():
            return args[0].copy_(self._rounding(_widened(args[0])))
        # A view or a change in place must reach the tensor itself, and not a wider copy of it.
        shares = (func.is_view and func is not _aten.lift_fresh.default) or func._schema.is_mutable
        args = [*args[:shares], *map(_widened, args[shares:])]
        kwargs = {key: each if key == "out" else _widened(each) for key, each in kwargs.items()}
        result = func(*args, **kwargs)
        return result if shares else _widened(result)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float32


def _widened(value: Any) -> Any:
    if type(value) is list:
        return [_widened(item) for item in value]
    if value is torch.float32:
        return torch.float64
    return _aten._to_copy.default(value, dtype=torch.float64) if _is_narrow(value) else value


def _narrowed(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.float64 else tensor
