"""Finds a model's entropy models, keeps them in float32, and reads their likelihoods."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.support.patching import patched


def is_a(module: nn.Module, *names: str) -> bool:
    """Return whether the module's class, or one of its base classes, has one of these names."""
    # Names are compared because papers' repositories often hold their own copy of these classes.
    return any(base.__name__ in names for base in type(module).__mro__)


def entropy_models(model: nn.Module) -> dict[str, Any]:
    """Return the model's entropy models, by module name."""
    kinds = ("EntropyModel", "EntropyModelVbr")
    return {name: m for name, m in model.named_modules() if is_a(m, *kinds)}


def bottlenecks(model: nn.Module) -> dict[str, Any]:
    """Return the model's entropy bottlenecks (entropy models with `quantiles`), by module name."""
    return {name: m for name, m in entropy_models(model).items() if hasattr(m, "quantiles")}


def is_quantile(name: str) -> bool:
    """Return whether a parameter's name is that of an entropy bottleneck's `quantiles`."""
    return name.rpartition(".")[2] == "quantiles"


@contextlib.contextmanager
def float32_entropy_models(models: Iterable[nn.Module], device_type: str) -> Iterator[None]:
    """Run the entropy models in float32 inside the block, even under autocast.

    In bf16, a cost of 9.7 bits at a large scale comes out as 16.5 bits.
    """
    modules = {module for model in models for module in entropy_models(model).values()}
    with contextlib.ExitStack() as undo:
        for module in modules:
            widened = functools.partial(in_float32, module.forward, device_type)
            undo.enter_context(patched(module, "forward", widened))
        yield


def in_float32(function: Callable[..., Any], device_type: str, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with autocast off, and with fp16 and bf16 arguments cast to float32."""
    with torch.autocast(device_type, enabled=False):
        return function(*_to_float32(args), **_to_float32(kwargs))


def is_halved(value: Any) -> bool:
    """Return whether a value is a tensor of 16-bit floats."""
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _to_float32(value: Any) -> Any:
    if is_halved(value):
        return value.float()
    if type(value) in (list, tuple):
        return type(value)(map(_to_float32, value))
    return {k: _to_float32(v) for k, v in value.items()} if isinstance(value, dict) else value


def likelihood_tensors(likelihoods: Any, name: str = "") -> dict[str, Tensor]:
    """Flatten a model's `likelihoods`, however nested, into a dict with dotted keys."""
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
    """Return the estimated size in bits: the sum of `-log2` over all the likelihoods."""
    return -torch.stack([p.log2().sum() for p in likelihood_tensors(likelihoods).values()]).sum()
