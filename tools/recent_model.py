"""A small codec in the manner of recent papers, such as TCM (Liu, Sun and Katto, 2023).

Its transforms step by residual blocks and pixel shuffles, with blocks between them that mix
convolutions and window attention. Its latents are coded in slices, rounded with a straight-through
gradient, and corrected by a predicted residual. It only trains: it has no `compress`.
"""

import torch
from compressai.entropy_models import EntropyBottleneck, GaussianConditional
from compressai.layers import (
    ResidualBlock,
    ResidualBlockUpsample,
    ResidualBlockWithStride,
    conv3x3,
    subpel_conv3x3,
)
from compressai.models import CompressionModel
from compressai.ops import quantize_ste
from torch import Tensor, nn

WINDOW, SLICES = 4, 4


class WindowAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            width, 2, 2 * width, 0, "gelu", batch_first=True, norm_first=True
        )

    def forward(self, x: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        windows = x.reshape(count, channels, height // WINDOW, WINDOW, width // WINDOW, WINDOW)
        windows = windows.permute(0, 2, 4, 3, 5, 1)
        mixed = self.layer(windows.reshape(-1, WINDOW**2, channels)).view(windows.shape)
        return mixed.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)


class MixedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.split, self.merge = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.local, self.wide = ResidualBlock(width // 2, width // 2), WindowAttention(width // 2)

    def forward(self, x: Tensor) -> Tensor:
        local, wide = self.split(x).chunk(2, 1)
        return x + self.merge(torch.cat([self.local(local), self.wide(wide)], 1))


def _head(wide: int, narrow: int) -> nn.Module:
    return nn.Sequential(conv3x3(wide, 48), nn.GELU(), conv3x3(48, narrow))


class RecentCodec(CompressionModel):
    def __init__(self, N: int, M: int) -> None:
        super().__init__()
        down, up, part = ResidualBlockWithStride, ResidualBlockUpsample, M // SLICES
        self.encoder = nn.Sequential(
            *(down(3, N), down(N, N), MixedBlock(N), down(N, N), MixedBlock(N), conv3x3(N, M, 2))
        )
        self.decoder = nn.Sequential(
            *(up(M, N), MixedBlock(N), up(N, N), MixedBlock(N), up(N, N), subpel_conv3x3(N, 3, 2))
        )
        self.h_a = nn.Sequential(down(M, N), conv3x3(N, N, 2))
        self.h_s = nn.Sequential(up(N, N), subpel_conv3x3(N, M, 2))
        known = [M + number * part for number in range(SLICES)]
        self.means = nn.ModuleList(_head(each, part) for each in known)
        self.scales = nn.ModuleList(_head(each, part) for each in known)
        self.residuals = nn.ModuleList(_head(each + part, part) for each in known)
        self.entropy_bottleneck = EntropyBottleneck(N)
        self.gaussian_conditional = GaussianConditional(None)

    def forward(self, x: Tensor) -> dict:
        y = self.encoder(x)
        z_hat, z_likelihoods = self.entropy_bottleneck(self.h_a(y))
        known, likelihoods = [self.h_s(z_hat)], []
        heads = zip(y.chunk(SLICES, 1), self.means, self.scales, self.residuals, strict=True)
        for part, means, scales, residual in heads:
            context = torch.cat(known, 1)
            mean = means(context)
            likelihoods.append(self.gaussian_conditional(part, scales(context), mean)[1])
            rounded = quantize_ste(part - mean) + mean
            known.append(rounded + 0.5 * residual(torch.cat([context, rounded], 1)).tanh())
        return {
            "x_hat": self.decoder(torch.cat(known[1:], 1)),
            "likelihoods": {"y": torch.cat(likelihoods, 1), "z": z_likelihoods},
        }
