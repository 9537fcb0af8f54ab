"""The built-in optimisers, with defaults that suit learned codecs."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from compressai_runner.config.schema import Count, NonNegative, Positive
from compressai_runner.optim.soap import SOAP


def soap(
    params: Any,
    lr: Positive = 1e-3,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: NonNegative = 0.0,
    precondition_frequency: Count = 10,
) -> torch.optim.Optimizer:
    """Build SOAP: Adam in the eigenbasis of Shampoo's preconditioner.

    See Vyas et al., arXiv 2409.11321.

    Args:
        params: The parameters or parameter groups to optimise. The runner passes them.
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square. The second
            also applies to the gradient's covariances.
        weight_decay: The weight decay, which is decoupled as in AdamW.
        precondition_frequency: The number of steps between updates of the eigenbases.

    Returns:
        The optimiser. A parameter's first gradient only sets its eigenbases, and does not change
            it.

    Raises:
        ValueError: If a beta is below 0, or is 1 or more.
    """
    return SOAP(params, lr, betas, weight_decay, precondition_frequency)


def adam(
    params: Any,
    lr: Positive = 1e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    """Build `torch.optim.Adam`, fused if all parameters are floating-point and contiguous.

    Args:
        params: The parameters or parameter groups to optimise. The runner passes them.
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: The term added to the denominator for numerical stability.
        weight_decay: The L2 penalty, which is added to the gradient.

    Returns:
        The optimiser.
    """
    return _fused(torch.optim.Adam, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def adamw(
    params: Any,
    lr: Positive = 1e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
) -> torch.optim.Optimizer:
    """Build `torch.optim.AdamW`, fused if all parameters are floating-point and contiguous.

    Args:
        params: The parameters or parameter groups to optimise. The runner passes them.
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: The term added to the denominator for numerical stability.
        weight_decay: The decoupled weight decay.

    Returns:
        The optimiser.
    """
    return _fused(torch.optim.AdamW, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def sgd(
    params: Any, lr: Positive = 1e-2, momentum: NonNegative = 0.0, weight_decay: NonNegative = 0.0
) -> torch.optim.Optimizer:
    """Build `torch.optim.SGD`.

    Args:
        params: The parameters or parameter groups to optimise. The runner passes them.
        lr: The learning rate.
        momentum: The momentum factor.
        weight_decay: The L2 penalty, which is added to the gradient.

    Returns:
        The optimiser.
    """
    return torch.optim.SGD(params, lr=lr, momentum=momentum, weight_decay=weight_decay)


def _fused(kind: type[torch.optim.Adam], params: Any, **settings: Any) -> torch.optim.Optimizer:
    """Build the optimiser with `fused=True` if the parameters allow it, and otherwise without.

    The fused kernel updates all tensors at once, and assumes that they are real and contiguous.
    """
    plain = kind(params, **settings)
    tensors = [p for group in plain.param_groups for p in group["params"]]
    if not all(p.is_floating_point() and (is_lazy(p) or p.is_contiguous()) for p in tensors):
        return plain
    groups = [group | {"fused": True} for group in plain.param_groups]
    optimizer = kind(groups, **settings, fused=True)
    optimizer.register_load_state_dict_pre_hook(_stay_fused)
    return optimizer


def _stay_fused(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    groups = [group | {"fused": True, "foreach": None} for group in saved["param_groups"]]
    return saved | {"param_groups": groups}
