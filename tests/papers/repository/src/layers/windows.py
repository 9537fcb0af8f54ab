import torch
from torch import nn


class ShiftedWindows(nn.Module):
    """Mixes the features of 2x2 windows, shifted by one. It needs two windows each way."""

    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(4 * channels, 4 * channels, 1)

    def forward(self, x):
        assert min(x.shape[-2:]) > 2, "a shift needs more than one window"
        scale = torch.tensor(0.1, device="cuda")
        windows = nn.functional.pixel_unshuffle(x.roll((1, 1), (2, 3)), 2)
        return x + scale * nn.functional.pixel_shuffle(self.mix(windows), 2).roll((-1, -1), (2, 3))
