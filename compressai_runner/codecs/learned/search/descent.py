"""Moves an image's latents down the gradient of the loss, through the model's own `forward`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.learned.coding.transforms import Transform, wrapped
from compressai_runner.codecs.learned.model_codec import ModelCodec
from compressai_runner.codecs.learned.search.rounding import Rounding, about_last_means, soft_round
from compressai_runner.models.faults import calling
from compressai_runner.models.outputs import lacks
from compressai_runner.models.speed.fast import form_for
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched

#: What each analysis transform gives, such as `y` for `g_a` and then `z` for `h_a`.
Latents = dict[Transform, Tensor]
#: Takes the output of `forward`, and returns the loss in bits.
Loss = Callable[[dict[str, Any]], Tensor]

# The first move, in quantiser steps. A search of over `_LONG` steps takes smaller ones.
_PACE, _LONG, _HYPER_FACTOR = 0.12, 60, 4
_FIRST_TEMPERATURE, _LAST_TEMPERATURE = 0.8, 0.3
_BETAS = 0.7, 0.95
# The synthesis runs in bf16 for this share of the steps, if that moves the loss by no more.
_BF16_SHARE, _BF16_ERROR = 0.8, 0.02
_HAS_BF16 = torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001  # it has no public name


def noting(latents: Latents, of: Transform, run: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """Run a transform, and note its latents. Like `giving`, this is a wrapper for `wrapped`."""
    output = run(*args, **kw)
    if not of.is_synthesis and isinstance(output, Tensor) and output.ndim == 4:
        latents[of] = output.clone()
    return output


def giving(latents: Latents, of: Transform, run: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    """Return a transform's latents without running it."""
    return latents[of].clone() if of in latents else run(*args, **kw)


def descend(
    codec: ModelCodec,
    x: Tensor,
    start: Latents,
    sizes: Latents,
    loss: Loss,
    steps: int,
    after_step: Callable[[], Any] = lambda: None,
) -> None:
    """Move `start` in place by steps of Adam, while the rounding hardens.

    `x` is the padded picture, and `sizes` has each latent's quantiser step, or 0 to hold it.
    """
    generator = torch.Generator().manual_seed(0)
    latents = {of: each.detach().requires_grad_() for of, each in start.items()}
    # torch's own Adam would import the compiler, which takes longer than a small image's search.
    moments = {of: each.new_zeros(2, *each.shape) for of, each in start.items()}
    sizes = sizes | {of: _hyper_sizes(start[of], sizes[of]) for of in list(start)[1:]}
    with _prepared(codec), about_last_means(codec.model):
        quick = _BF16_SHARE * steps if steps > 2 and _suits_bf16(codec, x, start, loss) else 0
        for step in range(steps):
            done = step / steps
            temperature = _FIRST_TEMPERATURE * (_LAST_TEMPERATURE / _FIRST_TEMPERATURE) ** done
            rounding = functools.partial(soft_round, temperature=temperature, generator=generator)
            output = _forward(codec, x, latents, rounding, bf16=step + 1 < quick)
            slopes = torch.autograd.grad(loss(output), [*latents.values()], materialize_grads=True)
            pace = _PACE * min(1, math.sqrt(_LONG / steps)) * (1 - 0.9 * done)
            pace *= math.sqrt(1 - _BETAS[1] ** (step + 1)) / (1 - _BETAS[0] ** (step + 1))
            for of, slope in zip(latents, slopes, strict=True):
                mean, square = moments[of]
                mean.lerp_(slope.nan_to_num(0, 0, 0), 1 - _BETAS[0])
                square.lerp_(slope.square().nan_to_num_(0), 1 - _BETAS[1])
                move = mean / (square.sqrt() + 1e-8) * sizes[of]
                start[of].sub_(move, alpha=pace)
            after_step()


def _hyper_sizes(latents: Tensor, sizes: Tensor) -> Tensor:
    """Let hyper-latents move faster, but hold the channels that the model does not use.

    In those, any other symbol costs the most bits there are, and no gradient leads back from it.
    """
    spread = latents.amax((2, 3), keepdim=True) - latents.amin((2, 3), keepdim=True)
    return _HYPER_FACTOR * sizes * (spread > sizes / 2)


def trial(codec: ModelCodec, side: int) -> tuple[Tensor, Latents]:
    """Return a made-up picture of at least this side, and its latents."""
    latents: Latents = {}
    x = codec.trial_input(*codec.padding.size(side, side))
    watching = wrapped(codec.transforms, functools.partial(noting, latents))
    with codec.exact(), calling(codec.model, "forward"), watching:
        if missing := lacks(codec.forward(x)):
            raise InputError(f"--search needs a forward() that returns '{missing}'.")
    return x, latents


def quantiser_steps(codec: ModelCodec) -> Latents:
    """Find by a trial how far each channel of the latents must move to change its symbols by 1.

    That is 1 in most models, but some scale their latents by a gain before they round them.
    """
    x, found = trial(codec, 64)
    generator, rounded = torch.Generator().manual_seed(0), []
    # Noise reaches beyond any dead zone.
    latents = {of: 3 * torch.randn(t.shape, generator=generator).to(t) for of, t in found.items()}
    gains = {of: t.requires_grad_().new_zeros(t.shape[1], 1, 1) for of, t in latents.items()}

    def note(values: Tensor) -> Tensor:
        rounded.append(values.sum())
        return values.data.round()

    with _prepared(codec):
        _forward(codec, x, latents, note)
        for total in rounded:
            inputs = [*latents.values()]
            slopes = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
            for of, slope in zip(latents, slopes, strict=True):
                gains[of] = gains[of].fmax(slope.abs().amax((0, 2, 3))[:, None, None])
    if not any(gain.any() for gain in gains.values()):
        raise InputError(
            f"--search finds no latents in {type(codec.model).__name__}. It needs a module, such "
            "as g_a, that turns the image into one tensor, which forward() rounds by torch.round."
        )
    return {of: gain.reciprocal().nan_to_num(posinf=0) for of, gain in gains.items()}


def _forward(
    codec: ModelCodec, x: Tensor, latents: Latents, rounding: Any, bf16: bool = False
) -> dict[str, Any]:
    def call(of: Transform, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (of.is_synthesis and bf16):
            return giving(latents, of, run, *args, **kwargs)
        with torch.autocast("cpu", torch.bfloat16):
            return run(*args, **kwargs).float()

    with wrapped(codec.transforms, call), Rounding(rounding):
        return codec.forward(x)


def _suits_bf16(codec: ModelCodec, x: Tensor, latents: Latents, loss: Loss) -> bool:
    """Return whether the CPU has bf16, and that is fine enough for this model, rate and picture."""
    if not (x.is_cpu and _HAS_BF16):
        return False
    plain = loss(_forward(codec, x, latents, torch.round)).item()
    try:
        quick = loss(_forward(codec, x, latents, torch.round, bf16=True)).item()
    except Exception:  # a layer of the model's own has no such form
        return False
    return abs(quick - plain) < _BF16_ERROR * plain


@contextlib.contextmanager
def _prepared(codec: ModelCodec) -> Iterator[None]:
    """Compute gradients in the block, but none of a weight, and with the synthesis' fast layers."""
    layers = [m for each in codec.transforms if each.is_synthesis for m in each.modules()]
    with codec.exact(), torch.enable_grad(), contextlib.ExitStack() as undo:
        undo.enter_context(calling(codec.model, "forward"))
        for weight in codec.model.parameters():
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        for layer, form in [(layer, form_for(layer)) for layer in layers]:
            if form:
                undo.enter_context(patched(layer, "forward", functools.partial(form, layer)))
        yield
