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
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321)."""
    return SOAP(params, lr, betas, weight_decay, precondition_frequency)


def adam(
    params: Any,
    lr: Positive = 1e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    """torch's, fused."""
    return _fused(torch.optim.Adam, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def adamw(
    params: Any,
    lr: Positive = 1e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
) -> torch.optim.Optimizer:
    """torch's, fused."""
    return _fused(torch.optim.AdamW, params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def sgd(
    params: Any, lr: Positive = 1e-2, momentum: NonNegative = 0.0, weight_decay: NonNegative = 0.0
) -> torch.optim.Optimizer:
    """torch's."""
    return torch.optim.SGD(params, lr=lr, momentum=momentum, weight_decay=weight_decay)


def _fused(kind: type[torch.optim.Adam], params: Any, **settings: Any) -> torch.optim.Optimizer:
    """With one kernel for all tensors, if they are real and plainly laid out, as it assumes."""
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
