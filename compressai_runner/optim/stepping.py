"""Skips bad optimiser steps and prepares steps for CUDA graphs, without waiting for the GPU."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten_with_path

from compressai_runner.optim.soap import SOAP
from compressai_runner.support.patching import patched


def held(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """Return the optimisers' parameters, each once, even if two optimisers hold it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return list({p: None for group in groups for p in group["params"]})


def stays_on_device(optimizer: Optimizer) -> bool:
    """Return whether the optimiser can skip a step by itself and take `lr` from a tensor."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        return all(group["fused"] for group in optimizer.param_groups)
    return type(optimizer) is SOAP


@contextlib.contextmanager
def skipped_unless(good: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Make optimiser steps inside the block change nothing if `good` is false.

    `good` is used as a tensor, so the host does not wait for the GPU to read it.
    """
    with contextlib.ExitStack() as stack:
        found_inf = (~good).float()
        for optimizer in filter(stays_on_device, optimizers):
            stack.enter_context(patched(optimizer, "found_inf", found_inf))
        if others := [each for each in optimizers if not stays_on_device(each)]:
            stack.enter_context(undone_unless(good, others))
        yield


@contextlib.contextmanager
def undone_unless(good: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Undo the optimiser steps made inside the block if `good` is false.

    This works for any optimiser, at the cost of a copy of the weights and its state. Counters that
    it keeps on the host still advance. A bad step runs on zero gradients, so everything stays
    finite, and `new * good + old * bad` then picks one of the two exactly.
    """
    keep = good.float()
    with torch.no_grad():
        gradients = [p.grad for p in held(optimizers) if p.grad is not None]
        for gradient in gradients:
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        if gradients:
            torch._foreach_mul_(gradients, keep)
        before = _tensors(optimizers, good.device)
        # torch documents its `_foreach` functions, and has no other names for them.
        copies = torch._foreach_mul(list(before.values()), 1 - keep)  # noqa: SLF001
        old = dict(zip(before, copies, strict=True))
    yield
    with torch.no_grad():
        after = _tensors(optimizers, good.device)
        paths = [path for path in old if path in after and after[path].shape == old[path].shape]
        torch._foreach_mul_([after[path] for path in paths], keep)
        torch._foreach_add_([after[path] for path in paths], [old[path] for path in paths])


def _tensors(optimizers: Sequence[Optimizer], device: torch.device) -> dict[Any, Tensor]:
    """Return the floating-point weights and optimiser state on `device`, keyed by their path.

    The path is the key because a step may replace a tensor with a new one.
    """
    states = [{id(p): state for p, state in o.state.items()} for o in optimizers]
    leaves, _ = tree_flatten_with_path([held(optimizers), states])
    return {
        path: leaf
        for path, leaf in leaves
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.device == device
    }


@contextlib.contextmanager
def capturable(optimizers: Sequence[Optimizer], rates: Tensor) -> Iterator[None]:
    """Mark each parameter group `capturable` inside the block, with its `lr` taken from `rates`.

    The old values are restored afterwards, so schedulers keep seeing floats.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    saved = [{"lr": group["lr"], "capturable": group.get("capturable", False)} for group in groups]
    for optimizer in optimizers:  # torch would warn of the warm-up steps before a capture
        optimizer._warned_capturable_if_run_uncaptured = True  # noqa: SLF001 - its only switch
    for group, rate in zip(groups, rates, strict=True):
        group.update(lr=rate, capturable=True)
    try:
        yield
    finally:
        for group, before in zip(groups, saved, strict=True):
            group.update(before)


def update_preconditioner(optimizers: Sequence[Optimizer], good: Tensor) -> None:
    """Update each SOAP optimiser's preconditioner, which a capturable step leaves out."""
    if soaps := [optimizer for optimizer in optimizers if isinstance(optimizer, SOAP)]:
        with skipped_unless(good, soaps):
            for soap in soaps:
                soap.update_preconditioner()
