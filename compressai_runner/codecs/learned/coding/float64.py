"""Runs a model in float64, all but its transforms, without changing it.

Two machines sum in different orders. In float32 that moves a few scales of an image to another
coding table, and the decoder loses its way. In float64 the errors are half a billion times smaller.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only

from compressai_runner.codecs.learned.coding.transforms import Transform, wrapped
from compressai_runner.support.dispatching import DispatchMode
from compressai_runner.support.patching import patched

_aten = torch.ops.aten
_to_copy = _aten._to_copy.default  # noqa: SLF001  # what `Tensor.to` dispatches to
_TORCHS_OWN = {*vars(nn.Module()), "_compiled_call_impl"} - {"_buffers"}


#: Each module's buffers, under `_buffers`, and its plain attributes, such as a cached mask.
State = dict[nn.Module, dict[str, Any]]


def state_of(model: nn.Module) -> State:
    """Copy what the model's modules hold beside their weights. Tensors are shared, not copied."""
    return {module: _copied(_data(module)) for module in model.modules()}


class Float64:
    """Holds the state that a model has in float64, apart from the one that it has in float32.

    Models cache masks and position tables. One that was made in float32 would bring its errors
    along, and one made in float64 would break a later `forward`. So each arithmetic has its own,
    and this one starts from the `state` that the model had before it ran.
    """

    def __init__(self, state: State, transforms: Sequence[Transform]) -> None:
        self._transforms = transforms
        self._narrow = {module for transform in transforms for module in transform.modules()}
        self._state = {module: _copied(data) for module, data in state.items()}
        self._copies: dict[Tensor, Tensor] = {}

    @contextlib.contextmanager
    def running(self, rounding: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Compute in float64 inside the block, with `rounding` in place of `torch.round`."""
        mode = _Promoting(rounding)
        with contextlib.ExitStack() as undo:
            for module in self._state:
                undo.enter_context(self._swapped(module))
            undo.enter_context(wrapped(self._transforms, mode.exempt))
            undo.enter_context(mode)
            yield

    @contextlib.contextmanager
    def _swapped(self, module: nn.Module) -> Iterator[None]:
        usual, ours = _data(module), self._state[module]
        with contextlib.ExitStack() as undo:
            if module not in self._narrow and "_buffers" in ours:
                ours["_buffers"] = self._wide(ours["_buffers"])
                weights = self._wide(module._parameters)  # noqa: SLF001  # torch's own dict
                undo.enter_context(patched(module, "_parameters", weights))
            _replace_data(module, usual, ours)
            try:
                yield
            finally:
                self._state[module] = _data(module)
                _replace_data(module, self._state[module], usual)

    def _wide(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Return float64 copies of the tensors, which are made once."""
        for tensor in tensors.values():
            if _is_narrow(tensor) and tensor not in self._copies:
                wide = tensor.detach().double()
                self._copies[tensor] = nn.Parameter(wide, False) if tensor.requires_grad else wide
        return {name: self._copies.get(tensor, tensor) for name, tensor in tensors.items()}


def _data(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, torch.jit.ScriptModule):  # which keeps its state in C++
        return {}
    attributes = vars(module).items()
    return {k: v for k, v in attributes if k not in _TORCHS_OWN and not callable(v)}


def _copied(data: dict[str, Any]) -> dict[str, Any]:
    return {k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in data.items()}


def _replace_data(module: nn.Module, old: dict[str, Any], new: dict[str, Any]) -> None:
    vars(module).update(new)
    for name in old.keys() - new.keys():
        del vars(module)[name]


def rounding_in_force() -> Callable[[Tensor], Tensor] | None:
    """Return what stands in for `torch.round` while a model runs in float64, and else None."""
    mode = _get_current_dispatch_mode()
    return mode.rounding if isinstance(mode, _Promoting) else None


def without_promoting() -> contextlib.AbstractContextManager[Any]:
    """Return a context for code that keeps its inputs' dtype and decides nothing by rounding.

    It then runs at full speed. Promoting costs 20 microseconds for each operation.
    """
    return _pop_mode_temporarily() if rounding_in_force() else contextlib.nullcontext()


class _Promoting(DispatchMode):
    """Turns every float32 tensor that the thread makes or computes with into float64.

    Weights alone would not do: models write `torch.zeros(...)` and `.float()`, and CompressAI's do
    too. A change of torch's default dtype would miss the second, and reach other threads.
    """

    def __init__(self, rounding: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.rounding, self._is_on = rounding, True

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
        # A view or a change in place must reach the tensor itself, and not a copy of it.
        shares = func._schema.is_mutable  # noqa: SLF001  # torch has no public way to ask
        shares |= func.is_view and func is not _aten.lift_fresh.default
        if not self._is_on:  # the rest of the model may have left a float64 mask in a transform
            return func(*args[:shares], *map(_narrowed, args[shares:]), **kwargs)
        if func is _aten.round.default and args[0].is_floating_point():
            return self.rounding(_widened(args[0]))
        if func is _aten.round_.default and args[0].is_floating_point():
            return args[0].copy_(self.rounding(_widened(args[0])))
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
    return _to_copy(value, dtype=torch.float64) if _is_narrow(value) else value


def _narrowed(value: Any) -> Any:
    if type(value) is list:
        return [_narrowed(item) for item in value]
    is_wide = isinstance(value, Tensor) and value.dtype is torch.float64
    return _to_copy(value, dtype=torch.float32) if is_wide else value
