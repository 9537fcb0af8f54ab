"""A model with the size and the manner of recent papers', on which to time the runner.

Its transforms have window attention between strided convolutions. Its latents are coded in five
slices, each with attention to a learned dictionary. With the default `width` it has about 120
million parameters. It is a load to measure with, and has never been trained.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from compressai.ans import BufferedRansEncoder, RansDecoder
from compressai.entropy_models import EntropyBottleneck, GaussianConditional
from compressai.models import CompressionModel
from compressai.models.utils import conv, deconv
from compressai.ops import quantize_ste
from torch import Tensor, nn

SLICES, ENTRIES = 5, 128


class Bottleneck(nn.Sequential):
    def __init__(self, width: int) -> None:
        half = width // 2
        layers = conv(width, half, 1, 1), conv(half, half, 3, 1), conv(half, width, 1, 1)
        super().__init__(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Gated(nn.Module):
    """A feed-forward layer for tokens of (batch, height, width, channels)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.mix = nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        gate = self.mix(gate.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.down(F.gelu(gate) * value)


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in (query, key, value))
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


class WindowAttention(nn.Module):
    """Takes several whole windows each way, so the model needs multiples of 128, from 256 up."""

    def __init__(self, width: int, window: int, shift: int = 0) -> None:
        super().__init__()
        self.window, self.shift = window, shift
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.gated = nn.Linear(width, width), Gated(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        (batch, height, width, channels), side = x.shape, self.window
        assert min(height, width) > side
        grid = batch, height // side, side, width // side, side, channels
        windows = self.norm(x).roll((self.shift, self.shift), (1, 2)).reshape(grid).transpose(2, 3)
        seen = attend(*self.qkv(windows.reshape(-1, side**2, channels)).chunk(3, -1), heads=4)
        seen = self.out(seen).view(windows.shape).transpose(2, 3).reshape(x.shape)
        return self.gated(x + seen.roll((-self.shift, -self.shift), (1, 2))).permute(0, 3, 1, 2)


def stage(width: int, depth: int, window: int) -> list[nn.Module]:
    attention = [WindowAttention(width, window, n % 2 * window // 2) for n in range(depth)]
    return [*(Bottleneck(width) for _ in range(3)), *attention, conv(width, width, 3, 1)]


class Slice(nn.Module):
    """Predicts one slice's distribution, and corrects its latents once they are known."""

    def __init__(self, known: int, latents: int, inner: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(conv(known, inner, 1, 1), *(Bottleneck(inner) for _ in range(4)))
        self.query, self.key = nn.Linear(inner, inner), nn.Linear(inner, inner)
        self.gated, self.leave = Gated(inner), nn.Linear(inner, latents)

        def head(channels: int) -> nn.Module:
            first, second, part = latents * 7 // 10, latents * 2 // 5, latents // SLICES
            layers = (
                conv(channels, first, 3, 1),
                conv(first, second, 3, 1),
                conv(second, part, 3, 1),
            )
            return nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])

        self.scales, self.means = head(known + latents), head(known + latents)
        self.correction = head(known + latents + latents // SLICES)

    def context(self, known: Tensor, dictionary: Tensor) -> Tensor:
        x = self.enter(known).permute(0, 2, 3, 1)
        found = attend(self.query(x).flatten(1, 2), self.key(dictionary), dictionary, heads=4)
        found = self.leave(self.gated(x + found.view(x.shape)))
        return torch.cat([known, found.permute(0, 3, 1, 2)], 1)


class Large(CompressionModel):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        a, b, c, hyper, latents = (width * n for n in (6, 9, 16, 12, 20))
        self.g_a = nn.Sequential(
            *(conv(3, a), *stage(a, 1, 8), conv(a, b), *stage(b, 2, 8)),
            *(conv(b, c), *stage(c, 12, 8), conv(c, latents)),
        )
        self.g_s = nn.Sequential(
            *(deconv(latents, c), *stage(c, 12, 8), deconv(c, b), *stage(b, 2, 8)),
            *(deconv(b, a), *stage(a, 1, 8), deconv(a, 3)),
        )
        self.h_a = nn.Sequential(conv(latents, hyper), *stage(hyper, 1, 4), conv(hyper, hyper, 3))
        self.h_s = nn.Sequential(
            deconv(hyper, hyper, 3), *stage(hyper, 2, 4), deconv(hyper, 2 * latents)
        )
        self.dictionary = nn.Parameter(torch.randn(1, ENTRIES, 2 * latents))
        known = (2 * latents + n * latents // SLICES for n in range(SLICES))
        self.slices = nn.ModuleList(Slice(each, latents, 2 * latents) for each in known)
        self.entropy_bottleneck = EntropyBottleneck(hyper)
        self.gaussian_conditional = GaussianConditional(None)

    def latents(self, z_hat: Tensor, code: Callable[..., Tensor]) -> Tensor:
        """Go through the slices. `code(number, scales, means)` gives each one's latents."""
        known = [self.h_s(z_hat)]
        for number, part in enumerate(self.slices):
            context = part.context(torch.cat(known, 1), self.dictionary)
            y_hat = code(number, part.scales(context), part.means(context))
            known.append(y_hat + part.correction(torch.cat([context, y_hat], 1)).tanh() / 2)
        return torch.cat(known[1:], 1)

    def forward(self, x: Tensor) -> dict:
        z = self.h_a(y := self.g_a(x))
        medians, found = self.entropy_bottleneck.quantiles[:, :, 1:2].detach(), []

        def code(number: int, scales: Tensor, means: Tensor) -> Tensor:
            part = y.chunk(SLICES, 1)[number]
            found.append(self.gaussian_conditional(part, scales, means)[1])
            return quantize_ste(part - means) + means

        x_hat = self.g_s(self.latents(quantize_ste(z - medians) + medians, code))
        likelihoods = {"y": torch.cat(found, 1), "z": self.entropy_bottleneck(z)[1]}
        return {"x_hat": x_hat, "likelihoods": likelihoods}

    def compress(self, x: Tensor) -> dict:
        z = self.h_a(y := self.g_a(x))
        z_strings, symbols, indexes = self.entropy_bottleneck.compress(z), [], []

        def code(number: int, scales: Tensor, means: Tensor) -> Tensor:
            part = self.gaussian_conditional.quantize(y.chunk(SLICES, 1)[number], "symbols", means)
            symbols.extend(part.flatten().tolist())
            indexes.extend(self.gaussian_conditional.build_indexes(scales).flatten().tolist())
            return part + means

        self.latents(self.entropy_bottleneck.decompress(z_strings, z.shape[2:]), code)
        (encoder := BufferedRansEncoder()).encode_with_indexes(symbols, indexes, *self.tables())
        return {"strings": [[encoder.flush()], z_strings], "shape": z.shape[2:]}

    def decompress(self, strings: list, shape: tuple[int, int]) -> dict:
        (decoder := RansDecoder()).set_stream(strings[0][0])
        tables = self.tables()

        def code(number: int, scales: Tensor, means: Tensor) -> Tensor:
            indexes = self.gaussian_conditional.build_indexes(scales).flatten().tolist()
            return torch.tensor(decoder.decode_stream(indexes, *tables)).view(means.shape) + means

        y_hat = self.latents(self.entropy_bottleneck.decompress(strings[1], shape), code)
        return {"x_hat": self.g_s(y_hat).clamp(0, 1)}

    def tables(self) -> list[list]:
        model = self.gaussian_conditional
        return [table.tolist() for table in (model.quantized_cdf, model.cdf_length, model.offset)]
