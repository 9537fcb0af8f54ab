"""Runs code that asks for a GPU by name on a machine that has none."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from compressai_runner.support.console import warn
from compressai_runner.support.errors import is_users_file
from compressai_runner.support.patching import patched

_warned: list[str] = []


@contextlib.contextmanager
def cuda_on_cpu(redirect_tensors: bool) -> Iterator[None]:
    """Make `torch.cuda.synchronize` and `set_device` do nothing, unless there is a GPU.

    With `redirect_tensors`, a tensor that is made on or moved to `cuda` also stays on the CPU.
    """
    with contextlib.ExitStack() as undo:
        if not torch.cuda.is_available():
            for name in ("synchronize", "set_device"):
                undo.enter_context(patched(torch.cuda, name, lambda device=None: None))
            if redirect_tensors:
                undo.enter_context(_OnTheCpu())
        yield


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            return _redirected(args[0])
        if func is Tensor.to and args[1:]:
            args = args[0], _device(args[1]), *args[2:]
        elif func is Tensor.type and getattr(args[-1], "__module__", "") == "torch.cuda":
            args = args[0], _redirected(getattr(torch, args[-1].__name__))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _device(kwargs["device"])}
        return func(*args, **kwargs)


def _device(given: Any) -> Any:
    named = isinstance(given, str | torch.device) and str(given).startswith("cuda")
    return _redirected("cpu") if named or type(given) is int else given


def _redirected(result: Any) -> Any:
    """Return `result`, and name the first of the user's files that asks for a GPU."""
    if not _warned:
        frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        _warned.append(file := next(filter(is_users_file, frames), "the model"))
        warn(f"{file} asks for CUDA by name. There is no GPU here, so tensors stay on the CPU")
    return result
