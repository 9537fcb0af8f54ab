"""Makes a model's `forward` differentiable in its latents, however it is written."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compressai_runner.models.entropy import entropy_models
from compressai_runner.support.patching import patched

_SOFTNESS = 1.6


def soft_round(values: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """Draw a point between the integers on either side, mostly close to the nearer one.

    This is stochastic Gumbel annealing (Yang, Bamler and Mandt, 2020), with the fraction's own
    logit. As the temperature falls, it becomes plain rounding.
    """
    low = values.floor()
    noise = torch.rand(values.shape, generator=generator).to(values.device).logit_(1e-6)
    odds = noise.add_((values - low).logit(1e-4), alpha=1 / temperature)
    return low + (odds / _SOFTNESS).sigmoid()


class Rounding(TorchFunctionMode):
    """Calls a function in place of `torch.round`, and lets nothing cut the gradient.

    So a model's own `x + (x.round() - x).detach()` gets that function's slope, and not 1.
    """

    def __init__(self, rounding: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._rounding = rounding

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.round, Tensor.round) and args[0].requires_grad:
            return self._rounding(args[0])
        if func is Tensor.round_ and args[0].requires_grad:
            return args[0].copy_(self._rounding(args[0].clone()))
        if func in (torch.detach, Tensor.detach):
            return args[0]
        if func is torch._C._set_grad_enabled:  # noqa: SLF001  # what `torch.no_grad` calls
            return None
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def about_last_means(model: nn.Module) -> Iterator[None]:
    """Where `forward` rounds latents before it has their means, use those of the call before.

    An autoregressive model's `forward` rounds about zero for its context and its picture, while its
    `compress` rounds about the means. As a search settles, the last means become the coder's.
    """
    bare: dict[Any, Tensor] = {}
    known: dict[Any, Tensor] = {}

    def quantize(run: Callable[..., Tensor], inputs: Tensor, mode: str, means: Any = None) -> Any:
        key = run, inputs.shape
        if means is None:
            bare[key], means = inputs, known.get(key)
        elif bare.get(key) is inputs:
            known[key] = means.data
        return run(inputs, mode, means)

    with contextlib.ExitStack() as undo:
        for module in entropy_models(model).values():
            own = functools.partial(quantize, module.quantize)
            undo.enter_context(patched(module, "quantize", own))
        yield
