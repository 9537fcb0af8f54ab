"""Small codecs, each with one habit of papers' code."""

from pathlib import Path

import torch
from compressai.models import FactorizedPrior, MeanScaleHyperprior
from torch import nn


class Plain(FactorizedPrior):
    """Untrained, but with latents that vary."""

    def __init__(self, N=4, M=6):
        super().__init__(N, M)
        with torch.no_grad():
            self.g_a[-1].weight *= 100


class FromTwoFiftySix(Plain):
    def __init__(self):
        super().__init__()
        self.g_a.register_forward_pre_hook(self.check)
        self.sizes = []

    def check(self, layer, inputs):
        self.sizes.append(size := tuple(inputs[0].shape[-2:]))
        assert all(side % 128 == 0 and side >= 256 for side in size)


class Switched(Plain):
    def __init__(self):
        super().__init__()
        self.calls = set()

    def forward(self, x, noisequant=False, scale=1.0):
        self.calls.add((self.training, noisequant, scale))
        return super().forward(x)

    def compress(self, x, flip=False):
        return super().compress(x.flip(-1) if flip else x)

    def decompress(self, strings, shape, flip=False):
        x_hat = super().decompress(strings, shape)["x_hat"]
        return {"x_hat": x_hat.flip(-1) if flip else x_hat}


class WithQp(Plain):
    """A higher `qp` means fewer bits. Each has a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.tensor(gain) for gain in (30.0, 8.0, 1.0))

    def gain(self, qp):
        return self.gains[qp]

    def forward(self, x, qp):
        y_hat, likelihoods = self.entropy_bottleneck(self.g_a(x) * self.gain(qp))
        return {"x_hat": self.g_s(y_hat / self.gain(qp)), "likelihoods": {"y": likelihoods}}

    def compress(self, x, qp):
        y = self.g_a(x) * self.gain(qp)
        return {"strings": [self.entropy_bottleneck.compress(y)], "shape": y.shape[-2:], "qp": qp}

    def decompress(self, strings, shape, qp):
        y_hat = self.entropy_bottleneck.decompress(strings[0], shape)
        return {"x_hat": self.g_s(y_hat / self.gain(qp)).clamp(0, 1)}


class WithLambda(WithQp):
    def gain(self, lmbda):
        return 100 * lmbda**0.5

    def forward(self, x, lmbda=0.01):
        return super().forward(x, lmbda)


class Vae(nn.Module):
    """Returns its loss under its own names, and codes to a list of strings that ends in a shape."""

    def __init__(self, config=None):
        super().__init__()
        self.inner = Plain(**config or {})
        self.compressing = False

    def forward(self, x, return_rec=False):
        output = self.inner(x)
        rate = -output["likelihoods"]["y"].log2().sum() / x[:, 0].numel()
        loss = rate + 77 * (output["x_hat"] - x).abs().mean()
        stats = {"loss": loss, "bppix": rate.item()}
        return stats | ({"im_hat": output["x_hat"]} if return_rec else {})

    def compress_mode(self, mode=True):
        self.inner.update(force=True)
        self.compressing = mode

    def compress(self, im):
        assert self.compressing
        coded = self.inner.compress(im)
        return [*coded["strings"], tuple(coded["shape"])]

    def decompress(self, compressed_object):
        return self.inner.decompress(compressed_object[:-1], compressed_object[-1])["x_hat"]


def small_vae(width=4):
    return Vae({"N": width})


class ToFile(Plain):
    """Writes its string to a file, and returns what else its decoder needs."""

    def compress(self, x, output_path):
        coded = super().compress(x)
        Path(output_path).write_bytes(coded["strings"][0][0])
        return {"y_shape": coded["shape"], "y_size": Path(output_path).stat().st_size, "sign": 1}

    def decompress(self, sign, y_shape, output_path):
        x_hat = super().decompress([[Path(output_path).read_bytes()]], y_shape)["x_hat"]
        return {"x_hat": sign * x_hat}


class InTuples(Plain):
    def forward(self, x):
        output = FactorizedPrior.forward(self, x)
        return output["x_hat"], *output["likelihoods"]["y"].chunk(2, 1)

    def compress(self, x):
        coded = super().compress(x)
        return coded["strings"], coded["shape"]


class LossAndInfo(WithQp):
    """Takes a `qp` and a lambda for each image, and its decoder takes the image's size."""

    def forward(self, x, qp, lambdas=None, get_loss_info=False):
        gain = torch.stack([*self.gains])[qp].view(-1, 1, 1, 1)
        y_hat, likelihoods = self.entropy_bottleneck(self.g_a(x) * gain)
        bpp = -likelihoods.log2().sum((1, 2, 3)) / x[0, 0].numel()
        mse = (self.g_s(y_hat / gain) - x).square().mean((1, 2, 3))
        info = {"rate": bpp, "error": mse, "text": "for a log"} if get_loss_info else None
        return (bpp + lambdas * mse).mean(), info

    def compress(self, x, qp):
        return {"bit_stream": super().compress(x, qp)["strings"][0][0], "x_hat": x}

    def decompress(self, bit_stream, height, width, qp):
        return super().decompress([[bit_stream]], (height // 16, width // 16), qp)


class Broken(Plain):
    def compress(self, x):
        return x.view(7)


class SideBranch(MeanScaleHyperprior):
    """Calls its transforms' layers one by one, and leaves a penalty to the training loop."""

    def __init__(self):
        super().__init__(4, 6)
        self.down = nn.ModuleList([nn.Conv2d(3, 4, 4, stride=4), nn.Conv2d(4, 6, 4, stride=4)])
        self.up = nn.ModuleList(nn.ConvTranspose2d(*n, 4, stride=4) for n in ((6, 4), (4, 3)))
        with torch.no_grad():
            for layer in (self.down[1], self.h_a[-1], self.h_s[-1]):
                layer.weight *= 30

    def ortho_loss(self):
        rows = self.down[0].weight.flatten(1)
        return (rows @ rows.T - torch.eye(4)).square().mean()

    def through(self, layers, branch, x):
        side, branch = x, iter(branch)
        for number, layer in enumerate(layers):
            x = layer(x)
            if number in (2, 6):
                side = next(branch)(side)
                x += side
        return x

    def forward(self, x):
        y = self.through(self.g_a, self.down, x)
        z_hat, z_likelihoods = self.entropy_bottleneck(self.h_a(y))
        y_hat, y_likelihoods = self.gaussian_conditional(y, *self.h_s(z_hat).chunk(2, 1))
        x_hat = self.through(self.g_s, self.up, y_hat)
        return {"x_hat": x_hat, "likelihoods": {"y": y_likelihoods, "z": z_likelihoods}}

    def compress(self, x):
        z = self.h_a(y := self.through(self.g_a, self.down, x))
        of_z = self.entropy_bottleneck.compress(z)
        indexes, means = self.prior(of_z, z.shape[2:])
        of_y = self.gaussian_conditional.compress(y, indexes, means)
        return {"strings": [of_y, of_z], "shape": z.shape[2:]}

    def decompress(self, strings, shape):
        indexes, means = self.prior(strings[1], shape)
        y_hat = self.gaussian_conditional.decompress(strings[0], indexes, means=means)
        return {"x_hat": self.through(self.g_s, self.up, y_hat).clamp_(0, 1)}

    def prior(self, strings, shape):
        scales, means = self.h_s(self.entropy_bottleneck.decompress(strings, shape)).chunk(2, 1)
        return self.gaussian_conditional.build_indexes(scales), means

    def update(self, force=False):
        """A small table is quick to make."""
        return super().update(torch.logspace(-0.95, 1.3, 24), force)
