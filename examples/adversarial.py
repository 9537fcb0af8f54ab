"""A discriminator of your own, for the built-in adversarial task.

compressai-runner train --config quickstart
compressai-runner train --config examples/adversarial.yaml
"""

import torch.nn.functional as F
from torch import Tensor, nn


def _patches(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(2 * width, 1, 3, padding=1),
    )


class TwoScales(nn.Module):
    """Gives logits for the patches of a picture, and of its half-size copy. High means a photo."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.fine, self.coarse = _patches(width), _patches(width)

    def forward(self, picture: Tensor) -> list[Tensor]:
        centred = 2 * picture - 1
        return [self.fine(centred), self.coarse(F.avg_pool2d(centred, 2))]
