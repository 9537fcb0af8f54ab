"""A CUDA graph's rules on the CPU: record the kernels once, then run them with no Python between.

As on a GPU, recording changes nothing, every tensor keeps its address, and numbers that Python
passed stay as they were.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class _Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        uploads = func is aten.lift_fresh.default and args[0].ndim
        # `x[mask]` calls `nonzero` inside, where this mode does not see it.
        indices = args[1] if func is aten.index.Tensor else ()
        selects = any(each is not None and each.dtype == torch.bool for each in indices)
        if uploads or selects or func in (aten._local_scalar_dense.default, aten.nonzero.default):
            self.found.append(str(func))
        return func(*args, **(kwargs or {}))


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = func._schema.arguments
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
        written = [t for t in tree_leaves(written) if t is not None]
        self.overwritten += [(t.detach(), t.detach().clone()) for t in written]
        result = func(*args, **kwargs)
        is_view = not written and any(each.alias_info for each in func._schema.returns)
        if not is_view and func.namespace == "aten":
            self.kernels.append(
                (func, _held(args), _held(kwargs), [] if written else _held(result))
            )
        return result


def _held(tree):
    """By address: a graph does not follow a later `weight.data = ...`."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class Recorder:
    device = torch.device("cpu")

    def __init__(self):
        self.captures = self.replays = 0

    def rehearsing(self):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def noting_waits(self):
        with _Waits() as waits:
            yield waits.found

    def capture(self, function):
        with torch.random.fork_rng([]), _Tape() as tape:
            outputs = function()
        for tensor, before in reversed(tape.overwritten):
            tensor.copy_(before)
        self.captures += 1

        @torch.no_grad()
        @torch.autocast("cpu", enabled=False)
        def replay():
            self.replays += 1
            for func, args, kwargs, kept in tape.kernels:
                result = func(*args, **kwargs)
                for old, new in zip(tree_leaves(kept), tree_leaves(result), strict=False):
                    if old is not None:
                        old.copy_(new)

        return outputs, replay
