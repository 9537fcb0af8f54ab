import torch
from compressai.models.priors import CompressionModel, EntropyBottleneck, GaussianConditional


class Hyperprior(CompressionModel):
    def __init__(self, N):
        super().__init__()
        self.entropy_bottleneck = EntropyBottleneck(N)
        self.gaussian_conditional = GaussianConditional(None)

    def compress(self, x):
        torch.cuda.synchronize()
        y = self.g_a(x.cuda())
        z = self.h_a(y)
        z_strings = self.entropy_bottleneck.compress(z)
        indexes, means = self.prior(z_strings, z.shape[-2:])
        y_strings = self.gaussian_conditional.compress(y, indexes, means)
        return {"strings": [y_strings, z_strings], "shape": z.shape[-2:]}

    def decompress(self, strings, shape):
        indexes, means = self.prior(strings[1], shape)
        y_hat = self.gaussian_conditional.decompress(strings[0], indexes, means=means)
        return {"x_hat": self.g_s(y_hat).clamp(0, 1)}

    def prior(self, z_strings, shape):
        scales, means = self.h_s(self.entropy_bottleneck.decompress(z_strings, shape)).chunk(2, 1)
        return self.gaussian_conditional.build_indexes(scales), means
