"""The built-in models `lapped-dct` and `lapped-dct-vbr`, which train in minutes on a CPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from compressai import ans
from compressai.models import CompressionModel
from pydantic import Field
from torch import Tensor, nn

from compressai_runner.config.schema import Count
from compressai_runner.models.built_in.lapped_context import (
    Coded,
    Context,
    LaplaceConditional,
    Pass,
)
from compressai_runner.models.built_in.lapped_transform import BLOCK, COLOURS, Analysis, Synthesis
from compressai_runner.models.channels import channels_in
from compressai_runner.support.errors import InputError

Width = Annotated[Count, Field(le=256)]
Bands = Annotated[Count, Field(le=64)]

# The best gain grows with the root of lambda. It starts at that for a lambda of 0.0067.
_FIRST_GAIN, _FIRST_LAMBDA = 3.7, 0.0067
# The gain's logarithm is this multiple of its parameter, so that it soon finds another lambda's.
_GAIN_PACE = 4


class LappedDct(CompressionModel):
    """A small image codec that starts as a lapped DCT, and so needs little training and few photos.

    It learns the quantiser's steps, the overlap of its blocks, and a context model that predicts
    each coefficient's scale from lower frequencies and from neighbouring blocks.

    Args:
        N: The width of the context model, up to 256.
        M: How many of the 768 coefficients of a 16x16 block are coded, from the lowest frequency
            up. It is at least 3, and limits the quality at high rates.
        channels: The number of bands, each with 256 coefficients. By default, the task's.
    """

    def __init__(self, N: Width = 32, M: Count = 320, channels: Bands | None = None) -> None:
        super().__init__()
        colours = channels or COLOURS
        most = max(colours, COLOURS) * BLOCK**2
        if not colours <= M <= most:
            raise InputError(f"expected a number from {colours} to {most}, not {M}.", "model.M")
        M = min(M, colours * BLOCK**2)  # so that the default suits gray images too
        self.g_a, self.g_s = Analysis(M, colours), Synthesis(M, colours)
        self.context = Context(N, M, colours)
        self.conditional = LaplaceConditional()
        self.log_gain = nn.Parameter(torch.zeros(1))
        self.log_channel_gains = nn.Parameter(torch.zeros(M))

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> "LappedDct":
        """Build the model of the size that these weights have, and load them."""
        sizes = len(state_dict["context.read.0.bias"]), len(state_dict["log_channel_gains"])
        model = cls(*sizes, channels=channels_in(state_dict))
        model.load_state_dict(state_dict)
        return model

    def forward(self, x: Tensor) -> dict[str, Any]:
        return self._forward(x, 1.0)

    def compress(self, x: Tensor) -> dict[str, Any]:
        return self._compress(x, 1.0)

    def decompress(self, strings: Sequence[Sequence[bytes]], shape: Any) -> dict[str, Any]:
        return self._decompress(strings, shape, 1.0)

    def _gains(self, factor: Tensor | float) -> Tensor:
        """Return what each channel is multiplied by before it is rounded."""
        learned = (_GAIN_PACE * self.log_gain + self.log_channel_gains).exp()
        return _FIRST_GAIN * factor * learned[:, None, None]

    def _forward(self, x: Tensor, factor: Tensor | float) -> dict[str, Any]:
        # 16 bits cannot hold a block's mean to a quantiser's step, and would save little here.
        with torch.autocast(x.device.type, enabled=False):
            gains = self._gains(factor)
            y = self.g_a(x) * gains
            symbols, means, scales = self.context(y, lambda step: _quantized(y, step))
            _, likelihoods = self.conditional(symbols.detach(), scales, training=False)
            if self.training:
                # The scales learn from the symbols' real cost. That has no slope at a zero, so the
                # gains and the transform learn from the cost with noise, which adds no value here.
                _, noisy = self.conditional(y - means, scales.detach())
                likelihoods = likelihoods * (noisy / noisy.detach())
            x_hat = self.g_s((symbols + means) / gains)
        return {"x_hat": x_hat, "likelihoods": {"y": likelihoods}}

    def _compress(self, x: Tensor, factor: Tensor | float) -> dict[str, Any]:
        y = self.g_a(x) * self._gains(factor)
        return {"strings": [[self._encoded(each) for each in y.split(1)]], "shape": y.shape[2:]}

    def _decompress(
        self, strings: Sequence[Sequence[bytes]], shape: Any, factor: Tensor | float
    ) -> dict[str, Any]:
        (y_strings,), gains = strings, self._gains(factor)
        decoded = (self._decoded(each, gains.new_zeros(1, 1, *shape)) for each in y_strings)
        y_hat = torch.cat([each.symbols + each.means for each in decoded])
        return {"x_hat": self.g_s(y_hat / gains).clamp_(0, 1)}

    def _encoded(self, y: Tensor) -> bytes:
        encoder, tables = ans.BufferedRansEncoder(), self._tables()

        def write(step: Pass) -> Tensor:
            symbols = _quantized(y, step)
            chosen = symbols[..., step.mask].flatten().int().tolist()
            encoder.encode_with_indexes(chosen, self._indexes(step), *tables)
            return symbols

        self.context(y, write)
        return encoder.flush()

    def _decoded(self, string: bytes, like: Tensor) -> Coded:
        decoder, tables = ans.RansDecoder(), self._tables()
        decoder.set_stream(string)

        def read(step: Pass) -> Tensor:
            symbols = like.new_tensor(decoder.decode_stream(self._indexes(step), *tables))
            return torch.zeros_like(step.scales).masked_scatter(step.mask, symbols)

        return self.context(like, read)

    def _indexes(self, step: Pass) -> list[int]:
        return self.conditional.build_indexes(step.scales[..., step.mask]).flatten().tolist()

    def _tables(self) -> list[Any]:
        coder = self.conditional
        # The native coder would crash without tables, and CompressAI's check of that is private.
        coder._check_cdf_size()  # noqa: SLF001
        return [table.tolist() for table in (coder.quantized_cdf, coder.cdf_length, coder.offset)]


def _quantized(y: Tensor, step: Pass) -> Tensor:
    """Round a pass's coefficients, with a pull towards zero where that saves the most bits.

    Under a Laplace distribution, the bits that a smaller magnitude saves go with 1 / scale. Only
    the encoder does this, so the constants are no part of the format. Gradients pass through.
    """
    values = y[:, step.channels] - step.means
    with torch.no_grad():
        pull = (0.04 + 0.08 / step.scales).clamp(max=0.4)
        symbols = (values - values.clamp(-pull, pull)).round()
    return symbols + (values - values.detach())


class LappedDctVbr(LappedDct):
    """`lapped-dct` for the task `variable_rate`, with the eight levels of CompressAI's `*-vbr`.

    A level only scales the coefficients before they are rounded, so all levels share all weights.

    Args:
        N: The width of the context model, up to 256.
        M: How many of the 768 coefficients of a 16x16 block are coded, from the lowest frequency
            up. It is at least 3, and limits the quality at high rates.
        channels: The number of bands, each with 256 coefficients. By default, the task's.
    """

    Gain: Tensor

    def __init__(self, N: Width = 32, M: Count = 512, channels: Bands | None = None) -> None:
        super().__init__(N, M, channels)
        self.lmbda = [0.0018, 0.0035, 0.0067, 0.013, 0.025, 0.0483, 0.0932, 0.18]
        self.register_buffer("Gain", (torch.tensor(self.lmbda) / self.lmbda[-1]).sqrt())
        nn.init.constant_(self.log_gain, math.log(self.lmbda[-1] / _FIRST_LAMBDA) / 2 / _GAIN_PACE)

    # The arguments are those of CompressAI's models: the level `s`, or a gain as `inputscale`.
    # `stage` chooses between their two paths, and this model has only one.
    def forward(self, x: Tensor, stage: int = 2, s: int = 1, inputscale: Any = 0) -> dict[str, Any]:
        return self._forward(x, self._factor(s, inputscale))

    def compress(
        self, x: Tensor, stage: int = 2, s: int = 1, inputscale: Any = 0
    ) -> dict[str, Any]:
        return self._compress(x, self._factor(s, inputscale))

    def decompress(
        self,
        strings: Sequence[Sequence[bytes]],
        shape: Any,
        stage: int = 2,
        s: int = 1,
        inputscale: Any = 0,
    ) -> dict[str, Any]:
        return self._decompress(strings, shape, self._factor(s, inputscale))

    def _factor(self, level: int, gain: Tensor | float) -> Tensor | float:
        return gain if isinstance(gain, Tensor) or gain else self.Gain[level]
