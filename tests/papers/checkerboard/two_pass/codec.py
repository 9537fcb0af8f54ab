"""A checkerboard codec in a package: no bottleneck, no auxiliary loss, a prior for each pass."""

import time

import torch
import torch.nn.functional as F
from compressai.ans import RansDecoder, RansEncoder
from torch import nn

from .prior import LaplacePrior


class TwoPassCodec(nn.Module):
    def __init__(self, config):
        super().__init__()
        N, self.M = config.N, config.M
        self.enc = nn.Sequential(
            nn.Conv2d(3, N, 4, 4), nn.BatchNorm2d(N), nn.GELU(), nn.Conv2d(N, self.M, 4, 4)
        )
        self.dec = nn.Sequential(
            nn.ConvTranspose2d(self.M, N, 4, 4), nn.GELU(), nn.ConvTranspose2d(N, 3, 4, 4)
        )
        size = config.context.kernel
        self.context = nn.Conv2d(self.M, 2 * self.M, size, padding=size // 2)
        self.anchor_scale = nn.Parameter(torch.zeros(1, self.M, 1, 1))
        self.priors = nn.ModuleList([LaplacePrior(), LaplacePrior()])
        self.refine = nn.Conv2d(3, 3, 3, padding=1)  # for the second stage of training
        self.masks = {}

    def update(self, scale_table):
        for prior in self.priors:
            prior.build(scale_table[:40])
        return True

    def mask(self, y):
        key = f"{y.size(2)}x{y.size(3)}"
        if key not in self.masks:
            self.masks[key] = (torch.arange(y.size(2))[:, None] + torch.arange(y.size(3))) % 2 == 0
        return self.masks[key].to(y.device)

    def passes(self, like, code):
        y_hat, anchors = torch.zeros_like(like), self.mask(like)
        means, scales = torch.zeros_like(like), self.anchor_scale.expand_as(like)
        for number, where in enumerate([anchors, ~anchors]):
            mu, scale = means[..., where], F.softplus(scales[..., where]) + 0.11
            y_hat = y_hat.clone()
            y_hat[..., where] = code(number, where, mu, scale) + mu
            means, scales = self.context(y_hat).chunk(2, 1)
        return y_hat

    def forward(self, x):
        y, likelihoods = self.enc(x), {}

        def code(number, where, mu, scale):
            r = y[..., where] - mu
            noisy = r + torch.rand_like(r) - 0.5 if self.training else r.round()
            likelihoods[f"pass_{number}"] = self.priors[number](noisy, scale)
            return (r.round() - r).detach() + r

        x_hat = self.dec(self.passes(y, code))
        return {"x_hat": x_hat, "likelihoods": likelihoods, "y_max": y.abs().max().item()}

    def compress(self, x):
        torch.cuda.synchronize()
        start = time.time()
        y, strings = self.enc(x), []

        def code(number, where, mu, scale):
            q = (y[..., where] - mu).round()
            arguments = self.priors[number].arguments(scale)
            strings.append(RansEncoder().encode_with_indexes(q.int().view(-1).numpy(), *arguments))
            return q

        self.passes(y, code)
        torch.cuda.synchronize()
        return {"strings": strings, "shape": list(y.shape[2:]), "cost_time": time.time() - start}

    def decompress(self, strings, shape, **kwargs):
        start = time.time()

        def code(number, where, mu, scale):
            arguments = self.priors[number].arguments(scale)
            q = RansDecoder().decode_with_indexes(strings[number], *arguments)
            return torch.tensor(q).view(mu.shape).to(mu)

        size = [1, self.M]
        like = torch.zeros(size + shape, device=self.anchor_scale.device)
        return {"x_hat": self.dec(self.passes(like, code)), "cost_time": time.time() - start}
