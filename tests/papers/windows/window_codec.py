"""Window attention, and channel slices in one rANS stream. A loose file, beside its layers."""

import math

import torch
from compressai.ans import BufferedRansEncoder, RansDecoder
from compressai.entropy_models import EntropyBottleneck, GaussianConditional
from compressai.models import CompressionModel
from compressai.models.utils import update_registered_buffers
from torch import nn
from window_layers import Down, WindowAttention, ste_round, up


def get_scale_table(low=0.11, high=16, levels=32):
    return torch.exp(torch.linspace(math.log(low), math.log(high), levels))


class WindowCodec(CompressionModel):
    def __init__(self, dims=[4, 4, 6], M=8, num_slices=2, drop_path=0.1, **kwargs):  # noqa: B006
        super().__init__()
        dims = dims if dims[0] == 3 else [3, *dims]
        self.num_slices, step = num_slices, M // num_slices
        self.g_a = nn.Sequential(
            *(Down(a, b) for a, b in zip(dims, [*dims[1:], M], strict=True)),
            WindowAttention(M, 4, drop_path),
        )
        self.g_s = nn.Sequential(
            WindowAttention(M, 4), up(M, dims[3]), nn.GELU(), up(dims[3], dims[2]), nn.GELU(),
            up(dims[2], dims[1]), up(dims[1], 3),
        )  # fmt: skip
        self.h_a = nn.Sequential(Down(M, 4), Down(4, 4), WindowAttention(4, 4))
        self.h_s = nn.Sequential(up(4, M), nn.GELU(), up(M, M))
        self.cc = nn.ModuleList(
            nn.Conv2d(M + step * i, 2 * step, 3, 1, 1) for i in range(num_slices)
        )
        self.lrp = nn.ModuleList(
            nn.Conv2d(M + step * (i + 1), step, 3, 1, 1) for i in range(num_slices)
        )
        self.entropy_bottleneck = EntropyBottleneck(4)
        self.gaussian_conditional = GaussianConditional(None)

    def update(self, scale_table=None, force=False):
        if scale_table is None:
            scale_table = get_scale_table()
        updated = self.gaussian_conditional.update_scale_table(scale_table, force=force)
        return updated | self.entropy_bottleneck.update()

    def load_state_dict(self, state_dict):
        names = ["_quantized_cdf", "_offset", "_cdf_length", "scale_table"]
        update_registered_buffers(
            self.gaussian_conditional, "gaussian_conditional", names, state_dict
        )
        super().load_state_dict(state_dict)

    @classmethod
    def from_state_dict(cls, state_dict):
        net = cls(state_dict["g_a.0.weight"].size(0), state_dict["g_a.6.weight"].size(0))
        net.load_state_dict(state_dict)
        return net

    def slices(self, hyper, quantise):
        done = []
        for i in range(self.num_slices):
            mu, scale = self.cc[i](torch.cat([hyper, *done], 1)).chunk(2, 1)
            y_hat = quantise(i, mu, scale)
            y_hat += 0.5 * torch.tanh(self.lrp[i](torch.cat([hyper, *done, y_hat], 1)))
            done.append(y_hat)
        return torch.cat(done, 1)

    def forward(self, x):
        y = self.g_a(x)
        z = self.h_a(y)
        _, z_likelihoods = self.entropy_bottleneck(z)
        medians = self.entropy_bottleneck._get_medians()
        parts, likelihoods, means = y.chunk(self.num_slices, 1), [], []

        def quantise(i, mu, scale):
            likelihoods.append(self.gaussian_conditional(parts[i], scale, mu)[1])
            means.append(mu)
            return ste_round(parts[i] - mu) + mu

        y_hat = self.slices(self.h_s(ste_round(z - medians) + medians), quantise)
        return {
            "x_hat": self.g_s(y_hat),
            "likelihoods": {"y": torch.cat(likelihoods, 1), "z": z_likelihoods},
            "para": {"means": torch.cat(means, 1), "y": y},
        }

    def tables(self):
        gc = self.gaussian_conditional
        return gc.quantized_cdf.tolist(), gc.cdf_length.int().tolist(), gc.offset.int().tolist()

    def compress(self, x):
        y = self.g_a(x)
        z = self.h_a(y)
        z_strings = self.entropy_bottleneck.compress(z)
        z_hat = self.entropy_bottleneck.decompress(z_strings, z.size()[-2:])
        parts, symbols, indexes = y.chunk(self.num_slices, 1), [], []

        def quantise(i, mu, scale):
            q = self.gaussian_conditional.quantize(parts[i], "symbols", mu)
            symbols.extend(q.reshape(-1).tolist())
            indexes.extend(self.gaussian_conditional.build_indexes(scale).reshape(-1).tolist())
            return q + mu

        self.slices(self.h_s(z_hat), quantise)
        encoder = BufferedRansEncoder()
        encoder.encode_with_indexes(symbols, indexes, *self.tables())
        return {"strings": [[encoder.flush()], z_strings], "shape": z.size()[-2:]}

    def decompress(self, strings, shape):
        decoder = RansDecoder()
        decoder.set_stream(strings[0][0])

        def quantise(i, mu, scale):
            indexes = self.gaussian_conditional.build_indexes(scale).reshape(-1).tolist()
            q = torch.Tensor(decoder.decode_stream(indexes, *self.tables())).reshape(mu.shape)
            return self.gaussian_conditional.dequantize(q, mu)

        hyper = self.h_s(self.entropy_bottleneck.decompress(strings[1], shape))
        return {"x_hat": self.g_s(self.slices(hyper, quantise)).clamp_(0, 1)}
