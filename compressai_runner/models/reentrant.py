"""Computes gradients through `torch.utils.checkpoint` in its default, reentrant form.

That form refuses `autograd.grad` and `backward(inputs=...)`, so a full backward pass is needed, and
it sets the gradients of all leaves.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn


def is_reentrant(loss: Tensor) -> bool:
    """Return whether the loss's autograd graph contains a reentrant checkpoint."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


@contextlib.contextmanager
def gradients_dropped(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Set each tensor's `grad` to None for the block, and restore the old one afterwards."""
    earlier = {leaf: leaf.grad for leaf in leaves}
    for leaf in earlier:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in earlier.items():
            leaf.grad = gradient


def gradients_of(
    loss: Tensor, leaves: Sequence[Tensor], model: nn.Module
) -> Sequence[Tensor | None]:
    """Return the gradients as `autograd.grad` does, even through a reentrant checkpoint.

    A leaf that the loss does not depend on gets None.
    """
    if not is_reentrant(loss):
        return torch.autograd.grad(loss, leaves, allow_unused=True)
    with gradients_dropped([*leaves, *model.parameters()]):
        loss.backward()
        return [leaf.grad for leaf in leaves]
