"""Makes a model in training ready to code: solved quantiles, masked weights, fresh tables."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.models.entropy import bottlenecks, entropy_models, is_a


def update_tables(model: Any) -> None:
    """Rebuild the coding tables. Without `force`, CompressAI keeps the ones that it has."""
    if isinstance(model, nn.ModuleDict):  # its `update` is the dict's
        for child in model.values():
            update_tables(child)
        return
    before = {m: getattr(m, "_quantized_cdf", None) for m in entropy_models(model).values()}
    _call_update(model, is_codec=bool(before) or hasattr(model, "compress"))
    # A model's own `update` may ignore `force`, or overlook one of several entropy models.
    for module, table in before.items() if hasattr(model, "compress") else ():
        if table is None or module._quantized_cdf is not table:
            continue
        if hasattr(module, "quantiles"):
            module.update(force=True)
        elif not table.numel() and hasattr(module, "update_scale_table"):
            module.update_scale_table(module.scale_table.tolist() or _usual_scales())


def _call_update(model: Any, is_codec: bool) -> None:
    if not callable(update := getattr(model, "update", None)) or isinstance(update, nn.Module):
        return
    named = inspect.signature(update).parameters
    given: dict[str, Any] = {}
    if "force" in named or any(p.kind is p.VAR_KEYWORD for p in named.values()):
        given["force"] = True
    if "scale_table" in named and named["scale_table"].default is inspect.Parameter.empty:
        given["scale_table"] = _usual_scales().to(next(model.parameters()).device)
    needed = {n for n, p in named.items() if p.default is p.empty and p.kind < p.VAR_POSITIONAL}
    if (is_codec or "force" in given) and needed <= given.keys():
        update(**given)


def _usual_scales() -> Tensor:
    from compressai.models.base import get_scale_table

    return get_scale_table()


@torch.no_grad()
def make_codable(model: nn.Module) -> None:
    """Solve the bottlenecks' quantiles and apply the convolutions' masks, in place.

    The weights are then right for coding, whether or not an auxiliary optimiser has converged.
    """
    for module in bottlenecks(model).values():
        if hasattr(module, "_update_quantiles"):
            module._update_quantiles()
        elif hasattr(module, "_logits_cumulative") and hasattr(module, "target"):
            _solve_quantiles(module)
    for module in model.modules():
        # The layer masks its weights in `forward`, but the decoder reads them directly.
        if is_a(module, "MaskedConv2d"):
            module.get_parameter("weight").mul_(module.get_buffer("mask"))


def _solve_quantiles(module: Any) -> None:
    """Solve the quantiles of a bottleneck copied from a CompressAI too old to do so itself."""
    from compressai.entropy_models import EntropyBottleneck

    logits = functools.partial(module._logits_cumulative, stop_gradient=True)
    far = torch.full_like(module.quantiles, 1e5)
    module.quantiles.copy_(EntropyBottleneck._search_target(logits, module.target, -far, far))
