"""A user's model, with an argument of text, whose files need notes on strings, shape and step."""

from compressai.models import FactorizedPrior
from torch import nn


class Net(FactorizedPrior):
    def __init__(self, N=4, M=6, ending="Identity"):
        super().__init__(N, M)
        self.g_s.append(getattr(nn, ending)())

    def compress(self, x, gain=1.0):
        y = self.g_a(x) * gain
        strings = {"y": self.entropy_bottleneck.compress(y)}
        shape = {"y": list(y.shape[2:]), "bytes": len(strings["y"][0])}
        return {"strings": strings, "shape": shape, "step": 1 / gain}

    def decompress(self, strings, shape, step):
        assert len(strings["y"][0]) >= shape["bytes"]
        y = self.entropy_bottleneck.decompress(strings["y"], shape["y"])
        return {"x_hat": self.g_s(y * step).clamp(0, 1)}
