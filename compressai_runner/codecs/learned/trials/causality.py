"""Checks that a decoder could know the distributions on which a model's estimated rate rests.

It follows gradients from a latent's scale and mean back to the latents. Rounding is made to pass
them, and other coded tensors to stop them: a hyper-latent rightly depends on the latents.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from compressai_runner.codecs.learned.model_codec import ModelCodec
from compressai_runner.codecs.twin import twin
from compressai_runner.models.entropy import entropy_models
from compressai_runner.models.outputs import predicted_bits
from compressai_runner.support import rng
from compressai_runner.support.errors import InputError

_PROBES = 32
# A gradient counts from this share of the largest, which rounding errors and soft masks stay under.
_LEAST_SHARE, _LEAST_GRADIENT = 1e-3, 1e-7


def check_estimate(codec: ModelCodec) -> None:
    """Raise InputError if a latent's distribution depends on it, directly or through a neighbour.

    Nothing is known of a model whose bits do not all come from CompressAI's entropy models, or
    whose `forward` passes no gradients.
    """
    fault = None
    with (
        contextlib.suppress(Exception),
        rng.preserved(codec.device),
        codec.exact(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        fault = _fault(_counted_calls(twin(codec)))
    if fault:
        raise InputError(
            f"no decoder could reach the estimated rate of {type(codec.model).__name__}: {fault}. "
            "A context may hold only what is decoded earlier. Check its masks (type A, not B), "
            "and that each hyper-latent has its likelihoods."
        )


class _Call:
    """One call of an entropy model. A latent is known by its index in the flattened input."""

    def __init__(self, name: str, inputs: list[Any], likelihoods: Tensor) -> None:
        self.name, self.likelihoods, (latents, *others) = name, likelihoods, inputs
        # A slice's context may have been cut from the whole tensor.
        base = latents._base  # noqa: SLF001  # torch has no public name for it
        whole = latents if base is None else base
        self.node, self._whole = latents.grad_fn, get_gradient_edge(whole)
        self._layout = whole.shape, whole.stride()
        self._view = latents.shape, latents.stride(), latents.storage_offset()
        # Those of a mixture have a multiple of the channels.
        self.parameters = [
            each.reshape(-1, latents.numel())
            for each in others
            if isinstance(each, Tensor) and each.requires_grad
            if each.shape[2:] == latents.shape[2:] and each.numel() % latents.numel() == 0
        ]
        #: Which likelihoods are in the rate. A pass over a checkerboard discards half of them.
        self.counted = torch.ones(likelihoods.numel(), dtype=torch.bool)
        #: The nodes of the graph at which its gradients stop.
        self.stops: set[Any] = set()

    def context_of(self, index: int) -> Tensor:
        """Return how far a latent's distribution depends on each, with 0 for not at all."""
        with contextlib.ExitStack() as undo:
            for node in self.stops:
                undo.enter_context(node.register_prehook(_stopped))
            total = torch.stack([each[:, index].sum() for each in self.parameters]).sum()
            (found,) = torch.autograd.grad(total, self._whole, retain_graph=True, allow_unused=True)
        if found is None:
            return torch.zeros(len(self.counted))
        found = found.new_empty_strided(*self._layout).copy_(found).abs_()
        found[found < max(_LEAST_SHARE * found.max().item(), _LEAST_GRADIENT)] = 0
        return found.as_strided(*self._view).flatten().cpu() * self.counted


def _counted_calls(codec: ModelCodec) -> list[_Call]:
    """Run `forward`, and return the calls that make up its rate, or none if they do not."""
    calls: list[_Call] = []
    layers: set[Any] = set()

    def note_call(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls.append(_Call(name, [*args, *kwargs.values()], output[1]))

    def note_layer(module: nn.Module, args: Any, output: Any) -> None:
        layers.add(getattr(output, "grad_fn", None))

    for name, module in entropy_models(codec.model).items():
        module.register_forward_hook(functools.partial(note_call, name), with_kwargs=True)
    for module in codec.model.modules():
        has_weights = module._parameters  # noqa: SLF001  # `parameters()` skips unset ones
        if has_weights and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(note_layer)
    x = codec.trial_input(*codec.padding.size(128, 128)).requires_grad_()
    with _StraightThrough():
        bits = predicted_bits(codec.forward(x), x)
    assert bits is not None
    each = [call.likelihoods for call in calls]
    slopes, explained = torch.autograd.grad(bits, each, retain_graph=True, allow_unused=True), 0.0
    for call, slope in zip(calls, slopes, strict=True):
        call.counted &= slope is not None and slope.flatten().cpu() != 0
        explained -= call.likelihoods.flatten().cpu()[call.counted].log2().sum().item()
    # Otherwise it may pay for a hyper-latent in a way of its own, and we could not stop there.
    if abs(bits.item() - explained) > 1e-4 * explained:
        return []
    made = {call: {*_back_to(layers, call.node)} for call in calls if call.counted.any()}
    for call, own in made.items():
        call.stops = set().union(*made.values()) - own
    return [call for call in made if call.parameters]


def _back_to(layers: set[Any], start: Any) -> Iterator[Any]:
    """Yield the nodes from a tensor's back to the layers', from any of which it may be rounded."""
    waiting, seen = [start], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if node not in layers:
                waiting += [parent for parent, _ in node.next_functions]


def _fault(calls: list[_Call]) -> str | None:
    generator = torch.Generator().manual_seed(0)
    for call in itertools.islice(itertools.cycle(calls), _PROBES):
        index = int(torch.multinomial(call.counted.float(), 1, generator=generator))
        if (context := call.context_of(index))[index]:
            return f"in {call.name}, a latent's distribution depends on that latent"
        if context.any() and call.context_of(int(context.argmax()))[index]:
            return f"in {call.name}, the distributions of two latents each depend on the other"
    return None


def _stopped(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


class _StraightThrough(TorchFunctionMode):
    _ROUNDINGS = torch.round, torch.floor, Tensor.round, Tensor.floor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in self._ROUNDINGS and args and args[0].requires_grad:
            return result.detach() + (args[0] - args[0].detach())
        return result
