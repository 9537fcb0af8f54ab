"""A small conditional video codec with a recurrent state. The preset `video-demo` trains it.

Each frame's latent is coded with a mean and a scale that depend on the frames before it. There is
no motion search, so it is far from the state of the art, but it trains in minutes on a CPU.
"""

import math

import torch
from compressai.entropy_models import EntropyBottleneck, GaussianConditional
from compressai.models import CompressionModel
from compressai.ops import quantize_ste
from torch import nn

BLOCK = 8


def dct(luma, chroma):
    """Return the filters of a block's lowest frequencies, so many for Y and for each of Cb, Cr."""
    n = torch.arange(BLOCK)
    waves = nn.functional.normalize(torch.cos(math.pi * n[:, None] * (n + 0.5) / BLOCK))
    order = (n[:, None] ** 2 + n**2).flatten().argsort(stable=True)
    blocks = torch.einsum("ai,bj->abij", waves, waves).flatten(0, 1)[order]
    planes = zip(torch.eye(3), (luma, chroma, chroma), strict=True)
    return torch.cat([blocks[:count, None] * plane[:, None, None] for plane, count in planes])


def size(values):
    return (1 + values.abs()).log()


def network(inputs, width, outputs):
    layers = nn.Conv2d(inputs, width, 1), nn.GELU(), nn.Conv2d(width, width, 3, padding=1)
    return nn.Sequential(*layers, nn.GELU(), nn.Conv2d(width, outputs, 1))


class ConditionalCodec(CompressionModel):
    """Codes YCbCr frames from -0.5 to 0.5, whose sides are multiples of 16.

    Its state is the last decoded latent, and a memory of where and how much the picture changes.
    """

    def __init__(self, levels=8, width=48, luma=56, chroma=12):
        super().__init__()
        filters = dct(luma, chroma)
        latent, side = len(filters), 8
        self.analysis = nn.Conv2d(3, latent, BLOCK, BLOCK, bias=False)
        self.synthesis = nn.ConvTranspose2d(latent, 3, BLOCK, BLOCK, bias=False)
        self.analysis.weight.data, self.synthesis.weight.data = filters, filters.clone()
        self.log_gains = nn.Parameter(torch.linspace(math.log(5), math.log(24), levels))
        self.hyper_analysis = nn.Sequential(
            nn.Conv2d(latent, width, 1), nn.GELU(), nn.Conv2d(width, side, 2, 2)
        )
        self.hyper_synthesis = nn.ConvTranspose2d(side, width, 4, 2, 1)
        self.first_memory = nn.Parameter(torch.zeros(1, width, 1, 1))
        self.prior = network(2 * width + latent, width, 2 * latent)
        self.remember = network(width + latent, width, width)
        self.deblock = network(latent, width, latent)
        for layer in (self.prior[-1], self.deblock[-1]):
            nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
        self.entropy_bottleneck = EntropyBottleneck(side)
        self.gaussian_conditional = GaussianConditional(None)

    def forward_frame(self, x, state, qp):
        y, state, gain = self._analysed(x, state, qp)
        z_hat, z_likelihoods = self.entropy_bottleneck(self._side(y, state, gain))
        means, scales = self._distribution(z_hat, state, gain)
        _, y_likelihoods = self.gaussian_conditional(y, scales, means)
        x_hat, state = self._decoded(quantize_ste(y - means), means, state, gain)
        likelihoods = {"y": y_likelihoods, "z": z_likelihoods}
        return {"x_hat": x_hat, "likelihoods": likelihoods, "state": state}

    def compress_frame(self, x, state, qp):
        y, state, gain = self._analysed(x, state, qp)
        z = self._side(y, state, gain)
        z_strings = self.entropy_bottleneck.compress(z)
        z_hat = self.entropy_bottleneck.decompress(z_strings, z.shape[2:])
        means, scales = self._distribution(z_hat, state, gain)
        symbols, coder = (y - means).round(), self.gaussian_conditional
        y_strings = coder.compress(symbols, coder.build_indexes(scales))
        _, state = self._decoded(symbols, means, state, gain)
        return {"strings": [y_strings, z_strings], "shape": z.shape[2:], "state": state}

    def decompress_frame(self, strings, shape, state, qp):
        z_hat, gain = self.entropy_bottleneck.decompress(strings[1], shape), self._gain(qp)
        state = state or self._first_state(1, 2 * shape[0], 2 * shape[1])
        means, scales = self._distribution(z_hat, state, gain)
        coder = self.gaussian_conditional
        symbols = coder.decompress(strings[0], coder.build_indexes(scales))
        x_hat, state = self._decoded(symbols, means, state, gain)
        return {"x_hat": x_hat, "state": state}

    def _gain(self, qp):
        """`qp` is a number when coding, and has an entry for each sample in training."""
        return self.log_gains[qp].exp().view(-1, 1, 1, 1)

    def _first_state(self, samples, rows, columns):
        memory = self.first_memory.expand(samples, -1, rows, columns)
        latent = memory.new_zeros(samples, self.analysis.out_channels, rows, columns)
        return {"latent": latent, "memory": memory}

    def _analysed(self, x, state, qp):
        y, gain = self.analysis(x), self._gain(qp)
        return y * gain, state or self._first_state(len(y), *y.shape[2:]), gain

    def _side(self, y, state, gain):
        return self.hyper_analysis(4 * size(y - state["latent"] * gain))

    def _distribution(self, z_hat, state, gain):
        """The mean is the last latent, less the share that the side information says is stale."""
        last = state["latent"] * gain
        known = self.hyper_synthesis(z_hat), state["memory"], size(last)
        stale, log_scales = self.prior(torch.cat(known, dim=1)).chunk(2, dim=1)
        return last * torch.sigmoid(4 - 4 * stale), (2 * log_scales).clamp(max=5).exp()

    def _decoded(self, symbols, means, state, gain):
        y_hat = symbols + means
        seen = torch.cat([state["memory"], size(symbols)], dim=1)
        x_hat = self.synthesis((y_hat + self.deblock(y_hat / 4)) / gain)
        return x_hat, {"latent": y_hat / gain, "memory": self.remember(seen).tanh()}
