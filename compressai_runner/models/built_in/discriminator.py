"""A small conditional discriminator, for the adversarial task."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from compressai_runner.config.schema import Count

#: The side of the blocks whose means are the condition.
_BLOCK = 8


class PatchDiscriminator(nn.Module):
    """Gives each patch of a picture a logit: high for an original, and low for a decoded one.

    It is conditional: beside the picture, it sees the original's mean over each block of 8x8
    pixels. So it judges whether the detail suits that content, and needs no codec's latent.

    Args:
        width: The channels of its first layer. They double with each further one.
        depth: How many layers halve the picture. With 3, a logit sees 38x38 pixels.
        channels: The images' bands. The runner passes the task's.
    """

    def __init__(
        self,
        width: Count = 32,
        depth: Annotated[int, Field(ge=1, le=6)] = 3,
        channels: Count = 3,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs = 2 * channels
        for outputs in (width * 2**n for n in range(depth)):
            layers += [spectral_norm(nn.Conv2d(inputs, outputs, 4, 2, 1)), nn.LeakyReLU(0.2)]
            inputs = outputs
        self.layers = nn.Sequential(*layers, spectral_norm(nn.Conv2d(inputs, 1, 3, padding=1)))

    def forward(self, picture: Tensor, original: Tensor) -> Tensor:
        means = F.avg_pool2d(original, _BLOCK, ceil_mode=True)
        coarse = F.interpolate(means, original.shape[-2:], mode="bilinear")
        # Fine detail has a small amplitude, and spectral norm keeps the layers from magnifying it.
        return self.layers(torch.cat([_BLOCK * (picture - coarse), 2 * coarse - 1], dim=1))
