"""What CompressAI's entropy models and masked layers need from the code around them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.support.patching import patched


def _is_a(module: nn.Module, *names: str) -> bool:
    # By name, because papers' repositories often hold their own copy of these classes.
    return any(base.__name__ in names for base in type(module).__mro__)


def entropy_models(model: nn.Module) -> dict[str, Any]:
    kinds = ("EntropyModel", "EntropyModelVbr")
    return {name: m for name, m in model.named_modules() if _is_a(m, *kinds)}


def bottlenecks(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in entropy_models(model).items() if hasattr(m, "quantiles")}


def is_quantile(name: str) -> bool:
    return name.rpartition(".")[2] == "quantiles"


def update_tables(model: Any) -> None:
    """Rebuild the coding tables. Without `force`, CompressAI keeps the ones that it has."""
    if isinstance(model, nn.ModuleDict):  # its `update` is the dict's
        for child in model.values():
            update_tables(child)
        return
    before = {m: getattr(m, "_quantized_cdf", None) for m in entropy_models(model).values()}
    _call_update(model, is_codec=bool(before) or hasattr(model, "compress"))
    # A model's own `update` may drop `force`, or overlook one of several entropy models.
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
    """Make the weights right for coding, whether or not an auxiliary optimiser has converged."""
    for module in bottlenecks(model).values():
        if hasattr(module, "_update_quantiles"):
            module._update_quantiles()
        elif hasattr(module, "_logits_cumulative") and hasattr(module, "target"):
            _solve_quantiles(module)
    for module in model.modules():
        # The layer masks its weights in `forward`, but the decoder reads them directly.
        if _is_a(module, "MaskedConv2d"):
            module.get_parameter("weight").mul_(module.get_buffer("mask"))


def _solve_quantiles(module: Any) -> None:
    """For a copy of the bottleneck from a release that could not yet do it."""
    from compressai.entropy_models import EntropyBottleneck

    logits = functools.partial(module._logits_cumulative, stop_gradient=True)
    far = torch.full_like(module.quantiles, 1e5)
    module.quantiles.copy_(EntropyBottleneck._search_target(logits, module.target, -far, far))


@contextlib.contextmanager
def float32_entropy_models(models: Iterable[nn.Module], device_type: str) -> Iterator[None]:
    """Exempt entropy models from autocast: in bf16, 9.7 bits at a large scale read as 16.5."""
    modules = {module for model in models for module in entropy_models(model).values()}
    with contextlib.ExitStack() as undo:
        for module in modules:
            widened = functools.partial(in_float32, module.forward, device_type)
            undo.enter_context(patched(module, "forward", widened))
        yield


def in_float32(function: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return function(*_widen(args), **_widen(kwargs))


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    return {k: _widen(v) for k, v in value.items()} if isinstance(value, dict) else value


def likelihood_tensors(likelihoods: Any, name: str = "") -> dict[str, Tensor]:
    """A model's `likelihoods`, however nested, as one flat mapping."""
    if isinstance(likelihoods, Tensor):
        return {name or "y": likelihoods}
    if likelihoods is None or isinstance(likelihoods, str | float | int):
        raise TypeError(f"the likelihoods '{name}' are {likelihoods!r}, not a tensor")
    items = likelihoods.items() if isinstance(likelihoods, dict) else enumerate(likelihoods)
    flat: dict[str, Tensor] = {}
    for key, value in items:
        flat |= likelihood_tensors(value, f"{name}.{key}" if name else str(key))
    return flat


def total_bits(likelihoods: Any) -> Tensor:
    return -torch.stack([p.log2().sum() for p in likelihood_tensors(likelihoods).values()]).sum()
