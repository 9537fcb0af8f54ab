"""The built-in optimisers, with defaults that suit learned codecs."""

from typing import Any

import torch
from pytorch_optimizer import SOAP

from compressai_runner.config.schema import Count, NonNegative, Positive


def soap(
    params: Any,
    lr: Positive = 1e-3,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: NonNegative = 0.0,
    precondition_frequency: Count = 10,
) -> torch.optim.Optimizer:
    """Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv 2409.11321)."""
    return SOAP(
        params,
        lr=lr,
        betas=betas,
        weight_decay=weight_decay,
        precondition_frequency=precondition_frequency,
    )


def adam(
    params: Any,
    lr: Positive = 1e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.0,
) -> torch.optim.Optimizer:
    return torch.optim.Adam(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def adamw(
    params: Any,
    lr: Positive = 1e-4,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: Positive = 1e-8,
    weight_decay: NonNegative = 0.01,
) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


def sgd(
    params: Any, lr: Positive = 1e-2, momentum: NonNegative = 0.0, weight_decay: NonNegative = 0.0
) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=lr, momentum=momentum, weight_decay=weight_decay)
