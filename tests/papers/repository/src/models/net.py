"""A codec with many papers' habits at once. It takes multiples of 128, from 256 up."""

import torch
from compressai.layers import Gate
from compressai.models.utils import conv, deconv
from compressai.ops import ste_round
from src.layers.windows import ShiftedWindows
from torch import nn

from .base import Hyperprior


class Net(Hyperprior):
    def __init__(self, N=16, M=24):
        super().__init__(N)
        self.g_a = nn.Sequential(conv(3, N, 7, 4), Gate(N), conv(N, M, 7, 4))
        self.g_s = nn.Sequential(deconv(M, N, 7, 4), Gate(N), deconv(N, 3, 7, 4))
        self.h_a = nn.Sequential(conv(M, N), nn.GELU(), conv(N, N), ShiftedWindows(N))
        self.h_s = nn.Sequential(deconv(N, N), nn.GELU(), deconv(N, 2 * M))

    def forward(self, x, noisequant=False):
        y = self.g_a(x)
        z_hat, z_likelihoods = self.entropy_bottleneck(self.h_a(y))
        scales, means = self.h_s(z_hat).chunk(2, 1)
        _, y_likelihoods = self.gaussian_conditional(y, scales, means)
        if noisequant:
            y_hat = y + torch.empty(y.shape).uniform_(-0.5, 0.5).cuda()
        else:
            y_hat = ste_round(y - means) + means
        return {"x_hat": self.g_s(y_hat), "likelihoods": {"y": y_likelihoods, "z": z_likelihoods}}
