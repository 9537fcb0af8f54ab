"""Stands in for a module of CompressAI's main branch, with the habits that its models have."""

from compressai.entropy_models import EntropyBottleneck
from compressai.models import FactorizedPrior
from compressai.registry import register_model
from torch import nn


class TokenBlock(nn.Module):
    """Has only CompressAI's and torch's layers, and fails on channels_last."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        return x + self.second(self.first(x).view(len(x), -1).view(x.shape))


@register_model("later")
class Later(FactorizedPrior):
    """Its N is not the width of its first layer, and it loops over the layers of `g_s`."""

    def __init__(self, N=2, latent_channels=6, depth=1):
        super().__init__(2 * N, latent_channels)
        self.g_a.insert(1, nn.Sequential(*(TokenBlock(2 * N) for _ in range(depth))))
        self.entropy_bottleneck = EntropyBottleneck(latent_channels)

    def decompress(self, strings, shape):
        x = self.entropy_bottleneck.decompress(strings[0], shape)
        for layer in self.g_s:
            x = layer(x)
        return {"x_hat": x.clamp_(0, 1)}

    @classmethod
    def from_state_dict(cls, state_dict):
        depth = sum(key.endswith(".first.bias") for key in state_dict)
        model = cls(len(state_dict["g_a.0.bias"]) // 2, len(state_dict["g_a.7.bias"]), depth)
        model.load_state_dict(state_dict)
        return model
