"""Makes a model in training ready to code: solved quantiles, masked weights, fresh tables."""

import contextlib
import functools
import inspect
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.models.entropy import bottlenecks, entropy_models, is_a
from compressai_runner.models.video.interface import method_of
from compressai_runner.support.patching import patched

_QUANTILE = "_standardized_quantile"


def update_tables(model: Any) -> None:
    """Rebuild the coding tables. Without `force`, CompressAI keeps the ones that it has."""
    if isinstance(model, nn.ModuleDict):  # its `update` is the dict's
        for child in model.values():
            update_tables(child)
        return
    with contextlib.ExitStack() as undo:
        for module in entropy_models(model).values():
            if _asks_scipy(module):  # for one number, after an import of most of a second
                undo.enter_context(patched(module, _QUANTILE, statistics.NormalDist().inv_cdf))
        _update(model)


def _asks_scipy(module: Any) -> bool:
    """Return whether the module takes the normal quantile as the installed CompressAI does."""
    from compressai.entropy_models import GaussianConditional

    is_stock = getattr(module, _QUANTILE, None) is getattr(GaussianConditional, _QUANTILE)
    return is_stock and type(module).update is GaussianConditional.update


def _update(model: Any) -> None:
    before = {m: _cdfs(m) for m in entropy_models(model).values()}
    codes = method_of(model, "compress") is not None
    _call_update(model, is_codec=bool(before) or codes)
    if not codes:
        return
    # A model's own `update` may ignore `force`, or overlook one of several entropy models.
    for module, table in before.items():
        if table is None or _cdfs(module) is not table:
            continue
        if hasattr(module, "quantiles"):
            module.update(force=True)
        elif not table.numel() and hasattr(module, "update_scale_table"):
            module.update_scale_table(module.scale_table.tolist() or _usual_scales())


def _cdfs(module: nn.Module) -> Tensor | None:
    return getattr(module, "_quantized_cdf", None)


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
            module._update_quantiles()  # noqa: SLF001 - CompressAI's solver has no public name
        elif hasattr(module, "_logits_cumulative") and hasattr(module, "target"):
            _solve_quantiles(module)
    for module in model.modules():
        # The layer masks its weights in `forward`, but the decoder reads them directly.
        if is_a(module, "MaskedConv2d"):
            module.get_parameter("weight").mul_(module.get_buffer("mask"))


def _solve_quantiles(module: Any) -> None:
    """Solve the quantiles of a bottleneck copied from a CompressAI too old to do so itself."""
    from compressai.entropy_models import EntropyBottleneck

    logits = functools.partial(cumulative_logits, module)
    far = torch.full_like(module.quantiles, 1e5)
    search = EntropyBottleneck._search_target  # noqa: SLF001 - it has no public name
    module.quantiles.copy_(search(logits, module.target, -far, far))


def cumulative_logits(module: Any, x: Tensor) -> Tensor:
    """Return the logits of a bottleneck's CDF at `x`, for which CompressAI has no public method."""
    return module._logits_cumulative(x, stop_gradient=True)  # noqa: SLF001
