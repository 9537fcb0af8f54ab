"""Starts a model as a linear codec, at the quantiser step that suits its loss, and checks that."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compressai_runner.models.entropy import entropy_models, likelihood_tensors
from compressai_runner.models.linear_start.entropy_fit import fit_entropy_model
from compressai_runner.models.linear_start.filters import Filters, design
from compressai_runner.models.linear_start.path import Layer, Path, UnsuitedError, find_path
from compressai_runner.models.linear_start.trial import Trial
from compressai_runner.models.linear_start.weights import Writer, quieten
from compressai_runner.models.outputs import predicted_bits

# Most coefficients of a photo are near 0, which calls for a larger step than theory at high rates.
_COARSER = 1.25
# The error that what lies between two layers may add, as a share of the variance of what it passes.
_TOLERANCE = 0.01
_PIXELS_TO_FIT = 2**21


@dataclass(frozen=True)
class LinearStart:
    """What was done to a model, as its run records it."""

    #: The layers that hold the transform, the side of its blocks, and the channels that it fills.
    layers: list[str]
    block: int
    channels: int
    is_lapped: bool
    #: The steps for which the entropy model was fitted.
    entropy_steps: int


def start_linear(
    model: nn.Module, loss: Callable[[Any], Tensor], batches: Sequence[Any], entropy_steps: int
) -> LinearStart:
    """Start the model's transforms as a KLT of the batches, and fit its entropy model to them.

    `loss` calls the model, which is in training mode, on a batch. If the model cannot hold a KLT,
    this raises `UnsuitedError`, perhaps with some weights changed.
    """
    trials = [Trial(model, loss, batch) for batch in batches]
    path = find_path(model, trials[0].run)
    with torch.no_grad():
        pictures = _pictures(path.layers[0], trials)
        ends = path.layers[0].module.bias, path.layers[-1].module.bias
        mean = pictures.mean((0, 2, 3)) * all(bias is not None for bias in ends)
        pictures -= mean[:, None, None]
        filters = design(path, pictures)
        latents = filters[len(path.analysis)]
        quieten(path)
        writer = Writer(path, filters, mean)
        writer.write(1, torch.ones_like(latents.spread))
        step, own_gain = _best_step(trials[0], path, latents), _own_gain(trials[0], path)
        # Reverse water-filling: a component that is weaker than the noise is not worth its bits.
        strengths = (1 - step**2 / 12 / latents.spread.square()).clamp(min=0.05).sqrt()
        writer.write(1 / (step * own_gain), strengths)
        first = _pictures(path.layers[0], trials[:1]) - mean[:, None, None]
        expected = _linear_error(first, latents, strengths, step)
        _check(trials[0], path, 1 / own_gain**2 / 12, expected)
    fit_entropy_model(trials, path.entropy, entropy_steps)
    return LinearStart(
        layers=[layer.name for layer in path.layers],
        block=latents.scale,
        channels=int(latents.spread.count_nonzero()),
        is_lapped=latents.analysis.shape[2] > latents.scale,
        entropy_steps=entropy_steps,
    )


def _shuffled(x: Tensor, scale: int, wanted: int) -> Tensor:
    if wanted > scale:
        return F.pixel_unshuffle(x, wanted // scale)
    return F.pixel_shuffle(x, scale // wanted)


def _pictures(first: Layer, trials: Sequence[Trial]) -> Tensor:
    """Return what the first layer is given, as pixels on the CPU, cropped to one size."""
    found: list[Tensor] = []
    for trial in trials:
        found += _shuffled(trial.until(first.module)[0], first.scales[0], 1).float().cpu()
    most = math.isqrt(_PIXELS_TO_FIT // len(found))
    height, width = (min(most, *(each.shape[axis] for each in found)) for axis in (1, 2))
    return torch.stack([each[:, :height, :width] for each in found])


def _best_step(trial: Trial, path: Path, latents: Filters) -> float:
    """Return the step for latents of gain 1 at which a further bit saves as much as it costs.

    What noise on the latents costs is read from the loss itself, so any distortion will do.
    """
    last, first = path.analysis[-1], path.synthesis[0]
    clean = _shuffled(trial.until(last.module)[1], last.scales[1], latents.scale)
    used = (latents.spread > 0).to(clean)
    noise = (torch.rand_like(clean) - 0.5) * used[:, None, None]

    def loss_with(step: float) -> float:
        given = _shuffled(clean + step * noise, latents.scale, first.scales[0])
        with first.module.register_forward_pre_hook(lambda *_: given):
            return float(trial.run())

    # At the best step, each latent's noise costs as much as 1 / (2 ln 2) bits.
    worth = _price_of_rate(trial) * float(used.sum()) / latents.scale**2 / (2 * math.log(2))
    least, step = loss_with(0), float(latents.spread[0]) / 20
    for _ in range(2):  # for MSE, once would do
        cost = (loss_with(step) + loss_with(-step)) / 2 - least
        if not (cost > 0 and worth > 0):
            raise UnsuitedError("its loss does not rise with both the rate and the error")
        step *= math.sqrt(worth / cost)
    return _COARSER * step


@torch.enable_grad()
def _price_of_rate(trial: Trial) -> float:
    """Return by how much the loss rises for a bit per pixel. A model's own loss may weigh it."""
    loss, inputs, outputs = trial.watch([trial.model])
    x, output = inputs[trial.model], outputs[trial.model]
    given = likelihood_tensors(output.get("likelihoods", output.get("bpp"))).values()
    rates = [each for each in given if each.requires_grad]

    def slope(value: Any) -> float:
        slopes = torch.autograd.grad(value, rates, retain_graph=True, materialize_grads=True)
        return sum(float((a * b.detach()).sum()) for a, b in zip(slopes, rates, strict=True))

    return slope(loss) / slope(predicted_bits(output, x)) * x[:, 0].numel()


def _own_gain(trial: Trial, path: Path) -> float:
    """Return the factor by which the model scales its latents to round them, as for a level."""
    last, coders = path.analysis[-1].module, list(entropy_models(trial.model).values())
    _, inputs, outputs = trial.watch([last, *coders])
    peaks = [float(inputs[each].abs().max()) for each in coders if each in inputs]
    return max(peaks) / float(outputs[last].abs().max()) if peaks else 1


def _check(trial: Trial, path: Path, noise: float, expected: float) -> None:
    """Refuse a model that changes what one layer hands to the next, or that errs much more in all.

    `noise` is the variance that rounding adds to the latents. `expected` is the KLT's own error.
    """
    model, last = trial.model, path.layers[-1]
    _, inputs, outputs = trial.watch([model, *(layer.module for layer in path.layers)])
    for layer, following in itertools.pairwise(path.layers):
        given = _shuffled(outputs[layer.module], layer.scales[1], following.scales[0])
        rounding = 2 * noise * (layer is path.analysis[-1])
        if not _error(inputs[following.module], given, rounding) <= _TOLERANCE:
            between = f"what lies between {layer.name} and {following.name}"
            raise UnsuitedError(f"{between} cannot be made to hand the picture on unchanged")
    if not _error(outputs[model]["x_hat"], inputs[model]) <= 2 * expected + 5 * _TOLERANCE:
        raise UnsuitedError(
            f"x_hat is not the picture that its layers, up to {last.name}, were set to give"
        )


def _linear_error(pictures: Tensor, latents: Filters, strengths: Tensor, step: float) -> float:
    """Return the error of the codec that the latents' filters make by themselves."""
    stride, padding = latents.scale, (latents.analysis.shape[2] - latents.scale) // 2
    y = F.conv2d(pictures, latents.analysis, None, stride, padding) * strengths[:, None, None]
    y += step * (torch.rand_like(y) - 0.5)
    decoded = F.conv_transpose2d(y, latents.synthesis, None, stride, padding)
    return _error(decoded, pictures[..., : decoded.shape[2], : decoded.shape[3]])


def _error(found: Tensor, wanted: Tensor, allowed: float = 0) -> float:
    """Return the squared error above what is allowed, as a share of the channels' variance."""
    if found.shape != wanted.shape:
        return math.inf
    return float((F.mse_loss(found, wanted) - allowed) / wanted.var((0, 2, 3)).mean())
