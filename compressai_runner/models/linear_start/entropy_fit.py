"""Fits a model's entropy model to its latents, without running the transforms again.

A new entropy model expects latents near 1, where a KLT's go from 0.1 to 100. Training would mend
that slowly, since the transforms cannot stand the learning rate that it takes.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compressai_runner.models.linear_start.trial import Trial
from compressai_runner.models.outputs import bits_per_pixel
from compressai_runner.support.patching import patched

# Adam's learning rate for a weight is `_PACE` over the number of its layer's inputs, up to a most.
_PACE, _MOST_RATE, _BIAS_RATE = 1.5, 0.03, 0.005


def fit_entropy_model(trials: Sequence[Trial], of_rate: list[Tensor], steps: int) -> None:
    """Minimise the rate of the trials' batches by those of these parameters that are not frozen."""
    parameters = [each for each in of_rate if each.requires_grad]
    if not (parameters and steps):
        return
    model = trials[0].model
    groups = [
        {"params": list(same), "lr": rate}
        for rate, same in itertools.groupby(sorted(parameters, key=_rate_for), _rate_for)
    ]
    adam = torch.optim.Adam(groups, foreach=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda step: min(1, 10 * (step + 1) / steps, 2 * (steps - step) / steps)
    )
    transforms = list(_outside(model, set(of_rate)))
    kept: list[dict[int, Any]] = [{} for _ in trials]
    for trial, outputs in itertools.islice(itertools.cycle(zip(trials, kept, strict=True)), steps):
        with _replaying(transforms, outputs), _reviving(model), torch.enable_grad():
            x, output = trial.until(model)
            bits_per_pixel(output, x).backward(inputs=parameters)
        nn.utils.clip_grad_norm_(parameters, 1)
        adam.step()
        adam.zero_grad()
        schedule.step()


def _rate_for(parameter: Tensor) -> float:
    return min(_PACE / parameter[0].numel(), _MOST_RATE) if parameter.ndim > 1 else _BIAS_RATE


def _outside(module: nn.Module, of_rate: set[Tensor]) -> Iterator[nn.Module]:
    """Yield the module's largest parts that have parameters, but none of these."""
    for child in module.children():
        own = set(child.parameters())
        if own & of_rate or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _outside(child, of_rate)
        elif own:
            yield child


@contextlib.contextmanager
def _reviving(model: nn.Module) -> Iterator[None]:
    """Give each ReLU a leaky gradient. Otherwise a quarter of a hyperprior's scales die at 0."""

    def relu(x: Tensor) -> Tensor:
        leaky = F.leaky_relu(x, 0.1)
        return leaky + (x.relu() - leaky).detach()

    with contextlib.ExitStack() as undo:
        for each in model.modules():
            if type(each) is nn.ReLU:
                undo.enter_context(patched(each, "forward", relu))
        yield


@contextlib.contextmanager
def _replaying(modules: list[nn.Module], outputs: dict[int, Any]) -> Iterator[None]:
    """Keep the modules' outputs by the order of their calls, or give those that were kept."""
    calls = itertools.count()

    def replay(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (number := next(calls)) not in outputs:
            with torch.no_grad():
                outputs[number] = forward(*args, **kwargs)
        return copy.deepcopy(outputs[number])

    with contextlib.ExitStack() as undo:
        for each in modules:
            undo.enter_context(patched(each, "forward", functools.partial(replay, each.forward)))
        yield
