from torch import nn


class Gate(nn.Module):
    """A layer that only this fork has."""

    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return 2 * x * self.mix(x).sigmoid()
