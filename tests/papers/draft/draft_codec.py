"""An idea on its first day: two conditional entropy models, and no coder yet."""

import numpy as np
import torch
from compressai.entropy_models import EntropyBottleneck, GaussianConditional
from compressai.layers import GDN
from compressai.models import CompressionModel
from compressai.models.utils import conv, deconv
from torch import nn


class ChannelGate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.fc = nn.Linear(channels, channels)

    def forward(self, x):
        b, c = x.shape[:2]
        pooled = x.view(b * c, -1).mean(1).view(b, c)
        if self.training and np.random.rand() < 0.3:
            pooled = pooled / max(1.0, float(pooled.detach().abs().max()))
        return x * self.fc(pooled).sigmoid().view(b, c, 1, 1)


class DraftCodec(CompressionModel):
    def __init__(self, N=4, groups=(2, 4)):
        super().__init__()
        self.groups = list(groups)
        M = sum(groups)
        self.stem = nn.Sequential(conv(3, N), GDN(N), conv(N, N), GDN(N))
        self.gate = ChannelGate(N)
        self.head = nn.Sequential(conv(N, N), GDN(N), conv(N, M))
        self.g_s = nn.Sequential(
            deconv(M, N), GDN(N, inverse=True), deconv(N, N), deconv(N, N), deconv(N, 3)
        )
        self.h_a = nn.Sequential(conv(M, N), nn.ReLU(), conv(N, N), nn.ReLU(), conv(N, N))
        self.h_s = nn.Sequential(deconv(N, N), deconv(N, N), deconv(N, M), nn.Softplus())
        self.entropy_bottleneck = EntropyBottleneck(N)
        self.conditionals = nn.ModuleList(GaussianConditional([0.11, 1.0, 8.0]) for _ in groups)
        self.register_buffer("calls", torch.zeros(()))

    def update(self, scale_table=None, force=False):
        return self.entropy_bottleneck.update(force=force)

    def forward(self, x):
        self.calls += self.training
        y = self.head(self.gate(self.stem(x))) * (1 + 3 / (1 + self.calls))
        z_hat, z_likelihoods = self.entropy_bottleneck(self.h_a(y))
        parts = zip(y.split(self.groups, 1), self.h_s(z_hat).split(self.groups, 1), strict=True)
        coded = [prior(*part) for prior, part in zip(self.conditionals, parts, strict=True)]
        return {
            "x_hat": self.g_s(torch.cat([y_hat for y_hat, _ in coded], 1)),
            "likelihoods": {"y": [p for _, p in coded], "z": z_likelihoods},
            "note": "slices are independent for now",
        }

    def compress(self, x):
        raise NotImplementedError("after the deadline")

    def decompress(self, strings, shape):
        pass
