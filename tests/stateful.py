"""Small video models with the habits of papers' code, and the manual's wrapper for one."""

import torch
from compressai.entropy_models import GaussianConditional
from compressai.models import CompressionModel
from compressai.ops import quantize_ste
from torch import nn


class Paper(CompressionModel):
    """Codes only inter frames, several at once, and keeps its references on `self`."""

    def __init__(self, frames=1):
        super().__init__()
        self.frames, self.frame, self.feature = frames, None, None
        self.gains = nn.Parameter(torch.linspace(2, 30, 64))
        self.from_frame, self.from_feature = nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 4, 3, padding=1)
        self.encoder, self.prior = nn.Conv2d(3 * frames, 4, 8, 8), nn.Conv2d(4, 4, 1)
        self.decoder = nn.ConvTranspose2d(8, 3 * frames, 8, 8)
        self.coder = GaussianConditional(None)

    def context(self, qp):
        fresh = self.feature is None
        context = self.from_frame(self.frame) if fresh else self.from_feature(self.feature)
        return context, self.prior(context).abs() + 1, self.gains[qp].view(-1, 1, 1, 1)

    def latent(self, x, gain):
        return self.encoder(x - self.frame.repeat(1, self.frames, 1, 1)) * gain

    def decoded(self, y_hat, context):
        x_hat = self.decoder(torch.cat([y_hat, context], 1)) / 8
        x_hat = x_hat + self.frame.repeat(1, self.frames, 1, 1)
        self.frame, self.feature = x_hat[:, -3:], (context + y_hat).tanh()
        return x_hat

    def forward_one_frame(self, x, qp):
        context, scales, gain = self.context(qp)
        _, likelihoods = self.coder(y := self.latent(x, gain), scales)
        x_hat = self.decoded(quantize_ste(y) / gain, context)
        bpp = -likelihoods.log2().sum((1, 2, 3)) / x[0].numel() * 3
        return {"x_hat": x_hat, "bpp": bpp, "mse": (x_hat - x).square().mean((1, 2, 3))}

    def compress(self, x, qp):
        context, scales, gain = self.context(qp)
        symbols = self.latent(x, gain).round()
        self.decoded(symbols / gain, context)
        return {"bit_stream": self.coder.compress(symbols, self.coder.build_indexes(scales))[0]}

    def decompress(self, bit_stream, qp):
        context, scales, gain = self.context(qp)
        symbols = self.coder.decompress([bit_stream], self.coder.build_indexes(scales))
        return {"x_hat": self.decoded(symbols / gain, context)}


class Grouped(Paper):
    """With every habit: four frames in a call, and a loss of its own, whose lambda it is given."""

    frames_per_call = 4

    def __init__(self):
        super().__init__(self.frames_per_call)

    def state_from(self, x_hat):
        return x_hat, None

    def run(self, state, method, *inputs):
        self.frame, self.feature = state
        output = method(*inputs) | {"state": (self.frame, self.feature)}
        return output | {k: output[k].split(3, dim=1) for k in output.keys() & {"x_hat"}}

    def forward_frame(self, x, state, qp, lambdas):
        output = self.run(state, self.forward_one_frame, x.flatten(1, 2), qp)
        output["bits"] = output["bpp"] * x[0, :, 0].numel()
        return output | {"loss": output["bpp"] + lambdas * 255**2 * output["mse"]}

    def compress_frame(self, x, state, qp):
        output = self.run(state, self.compress, x.flatten(1, 2), qp)
        return {"y": [output["bit_stream"]]}, None, output["state"]

    def decompress_frame(self, strings, shape, state, qp):
        return self.run(state, self.decompress, *strings["y"], qp)


class Whole(Paper):
    """Codes its own intra frames, against gray, and has one rate."""

    def run(self, state, size, method, *inputs):
        gray = torch.full((size[0], 3, *size[-2:]), 0.5, device=self.gains.device)
        self.frame, self.feature = (state["frame"], state["feature"]) if state else (gray, None)
        output = method(*inputs, 40)
        output["state"] = {"frame": self.frame, "feature": self.feature}
        self.frame = self.feature = None
        return output

    def forward_frame(self, x, state):
        return self.run(state, x.shape, self.forward_one_frame, x)

    def compress_frame(self, x, state):
        output = self.run(state, x.shape, self.compress, x)
        return {"strings": [[output["bit_stream"]]], "shape": x.shape, "state": output["state"]}

    def decompress_frame(self, strings, shape, state):
        return self.run(state, shape, self.decompress, strings[0][0])
