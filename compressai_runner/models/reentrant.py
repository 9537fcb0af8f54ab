"""Backward passes through `torch.utils.checkpoint` in its default, reentrant form.

That form refuses `autograd.grad` and `backward(inputs=...)`, so all leaves get their gradients.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn


def is_reentrant(loss: Tensor) -> bool:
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
    """Inside, their `grad` starts empty. Afterwards it is what it was."""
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
    """As `autograd.grad`, with None for a leaf that the loss does not reach."""
    if not is_reentrant(loss):
        return torch.autograd.grad(loss, leaves, allow_unused=True)
    with gradients_dropped([*leaves, *model.parameters()]):
        loss.backward()
        return [leaf.grad for leaf in leaves]
