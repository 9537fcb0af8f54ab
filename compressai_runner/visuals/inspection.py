"""Runs one forward pass, and captures the latents that the model does not return."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.models.entropy import entropy_models, likelihood_tensors
from compressai_runner.models.outputs import extra_tensors


@dataclass(frozen=True)
class Inspection:
    """Holds a model's latents for one image, and where their bits go.

    `bits` and `latents` hold tensors of (channels, height, width), by the latent's name.
    `bits_per_pixel` is the cost of all latents, spread over the image's (height, width).
    `extras` holds the other tensors that the model returned, as they are.
    """

    bits: dict[str, Tensor]
    latents: dict[str, Tensor]
    bits_per_pixel: Tensor
    extras: dict[str, Tensor]


@torch.no_grad()
def inspect_model(codec: LearnedCodec, pixels: Tensor) -> Inspection:
    """Run the codec's model on an image, and return its latents and their costs in bits."""
    model, x = codec.model, codec.model_input(pixels)
    seen: list[Any] = []
    with contextlib.ExitStack() as hooks:
        # Models that code y in slices show it whole only as the output of g_a.
        if isinstance(getattr(model, "g_a", None), torch.nn.Module):
            hooks.enter_context(model.g_a.register_forward_hook(lambda m, i, out: seen.append(out)))
        for module in entropy_models(model).values():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, i: seen.extend(i[:1])))
        output = codec.forward(x)
    likelihoods = likelihood_tensors(output.get("likelihoods", {}))
    bits, latents = {}, {}
    area = torch.zeros(x.shape[-2:])
    for name, likelihood in likelihoods.items():
        if likelihood.ndim != 4:
            continue
        bits[name] = -likelihood[0].log2().cpu()
        spread = F.interpolate(bits[name].sum(0)[None, None], x.shape[-2:])[0, 0]
        area += spread * (bits[name][0].numel() / area.numel())
        matches = [t for t in seen if isinstance(t, Tensor) and t.shape == likelihood.shape]
        if matches:
            latents[name] = matches[0][0].cpu()
    area = codec.padding.crop(area, *pixels.shape[1:])
    return Inspection(bits, latents, area, extra_tensors(output))
