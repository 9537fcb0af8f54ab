"""Optimiser steps that never make the host wait: skipping a bad one, and replaying from a graph."""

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
    """Each parameter once, even if two optimisers hold it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return list({p: None for group in groups for p in group["params"]})


def stays_on_device(optimizer: Optimizer) -> bool:
    """Whether it skips a step by itself, and can take its learning rate from a tensor."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        return all(group["fused"] for group in optimizer.param_groups)
    return type(optimizer) is SOAP


@contextlib.contextmanager
def skipped_unless(good: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Steps made inside change nothing if `good` is false, which is never read."""
    with contextlib.ExitStack() as stack:
        found_inf = (~good).float()
        for optimizer in filter(stays_on_device, optimizers):
            stack.enter_context(patched(optimizer, "found_inf", found_inf))
        if others := [each for each in optimizers if not stays_on_device(each)]:
            stack.enter_context(undone_unless(good, others))
        yield


@contextlib.contextmanager
def undone_unless(good: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """For any optimiser, at the cost of a copy of its state. Its counters on the host go on.

    A bad step runs on zero gradients, so all stays finite, and `new * good + old * bad` then picks
    one of the two exactly.
    """
    keep = good.float()
    with torch.no_grad():
        gradients = [p.grad for p in held(optimizers) if p.grad is not None]
        for gradient in gradients:
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        if gradients:
            torch._foreach_mul_(gradients, keep)
        before = _tensors(optimizers, good.device)
        old = dict(zip(before, torch._foreach_mul(list(before.values()), 1 - keep), strict=True))
    yield
    with torch.no_grad():
        after = _tensors(optimizers, good.device)
        paths = [path for path in old if path in after and after[path].shape == old[path].shape]
        torch._foreach_mul_([after[path] for path in paths], keep)
        torch._foreach_add_([after[path] for path in paths], [old[path] for path in paths])


def _tensors(optimizers: Sequence[Optimizer], device: torch.device) -> dict[Any, Tensor]:
    """Weights and optimiser state, by their place: a step may replace a tensor with a new one."""
    states = [{id(p): state for p, state in o.state.items()} for o in optimizers]
    leaves, _ = tree_flatten_with_path([held(optimizers), states])
    return {
        path: leaf
        for path, leaf in leaves
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.device == device
    }


@contextlib.contextmanager
def capturable(optimizers: Sequence[Optimizer], rates: Tensor) -> Iterator[None]:
    """Inside, each group takes its learning rate from `rates`. Schedulers keep seeing floats."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    saved = [{"lr": group["lr"], "capturable": group.get("capturable", False)} for group in groups]
    for optimizer in optimizers:  # torch warns of a capturable step that is only a rehearsal
        optimizer._warned_capturable_if_run_uncaptured = True
    for group, rate in zip(groups, rates, strict=True):
        group.update(lr=rate, capturable=True)
    try:
        yield
    finally:
        for group, before in zip(groups, saved, strict=True):
            group.update(before)


def update_preconditioner(optimizers: Sequence[Optimizer], good: Tensor) -> None:
    """What a capturable step leaves to the host."""
    if soaps := [optimizer for optimizer in optimizers if isinstance(optimizer, SOAP)]:
        with skipped_unless(good, soaps):
            for soap in soaps:
                soap.update_preconditioner()
