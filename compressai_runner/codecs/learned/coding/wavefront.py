"""Codes the latents of CompressAI's autoregressive models a slanted front at a time.

CompressAI visits one position after another. But under a 5x5 mask, a position needs only those to
its left and, in the two rows above, those up to two columns to its right. So if each row lags three
columns behind the one above, one position of every row can be coded at once: 141 steps for a Kodak
image, in place of 1,536. Each symbol keeps its probability, and only their order changes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from compressai import ans
from compressai.latent_codecs import RasterScanLatentCodec
from compressai.models import JointAutoregressiveHierarchicalPriors
from compressai.models.vbr import JointAutoregressiveHierarchicalPriorsVbr
from torch import Tensor, nn

from compressai_runner.codecs.learned.coding.float64 import rounding_in_force, without_promoting
from compressai_runner.models.complexity import count_skipped
from compressai_runner.models.speed.layout import is_stock
from compressai_runner.support.extras import installed_version
from compressai_runner.support.patching import patched

# Means feed back into the context, so two machines' errors in them grow from front to front. In
# float64, the means of an image with more positions than this are rounded to this step, under the
# margin, which ends that. Both numbers are part of the file format.
_FEW_POSITIONS, _MEANS_STEP = 4096, 2**-7
_SHAPE_LACKS_CHANNELS = installed_version("compressai") == "1.2.8"


@dataclass(frozen=True)
class Loop:
    """A module's serial loop: the names of its two methods, and what stands in for them."""

    module: nn.Module
    replacements: dict[str, Callable[..., Any]]


def serial_loops(model: nn.Module) -> list[Loop]:
    """Find the modules that inherit both directions of one of CompressAI's serial loops."""
    return [
        Loop(module, {name: functools.partial(f, module) for name, f in methods.items()})
        for module in model.modules()
        for owner, methods in _REPLACEMENTS.items()
        if all(
            getattr(getattr(module, n, None), "__func__", None) is vars(owner)[n] for n in methods
        )
        and _is_causal(getattr(module, "context_prediction", None))
        and isinstance(getattr(module, "entropy_parameters", None), nn.Module)
    ]


@contextlib.contextmanager
def by_fronts(loops: Sequence[Loop]) -> Iterator[None]:
    """Replace the serial loops inside the block."""
    with contextlib.ExitStack() as undo:
        for loop in loops:
            for name, replacement in loop.replacements.items():
                undo.enter_context(patched(loop.module, name, replacement))
            for layer in loop.module.get_submodule("entropy_parameters").modules():
                if _is_pointwise(layer):
                    undo.enter_context(patched(layer, "forward", _as_linear(layer)))
        yield


def _is_causal(context: Any) -> bool:
    """Return whether a square mask shows nothing from its centre on, in raster order."""
    mask = getattr(context, "mask", None)
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[2] != mask.shape[3]:
        return False
    return not mask.flatten(2)[..., mask.shape[2] ** 2 // 2 :].any()


def _is_pointwise(layer: Any) -> bool:
    is_plain = type(layer) is nn.Conv2d and "forward" not in vars(layer)
    return is_plain and (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1)


def _as_linear(layer: Any) -> Callable[[Tensor], Tensor]:
    """Make a 1x1 convolution one matrix product for a front, which torch would do one by one."""

    def forward(x: Tensor) -> Tensor:
        if x.shape[2:] != (1, 1):
            return nn.Conv2d.forward(layer, x)
        return _linear(x.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None]

    return forward


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply a front. In float64, MKL takes rows in fours, and two or three left over are slow.

    Float32 is left as it is, since its last bits are part of a file.
    """
    if rows.dtype != torch.float64 or len(rows) < 3 or len(rows) % 4 < 2:
        return F.linear(rows, weight, bias)
    return F.linear(F.pad(rows, (0, 0, 0, -len(rows) % 4)), weight, bias)[: len(rows)]


class _Fronts:
    """Codes one image's latents. They come padded for the context, and are replaced in place."""

    def __init__(self, module: Any, padded: Tensor, params: Tensor) -> None:
        self.module, self.gaussian = module, module.gaussian_conditional
        self.padded, self.params = padded, params
        # Stock layers compute in the dtype that they are given, if that is their weights'.
        parts = *module.entropy_parameters.modules(), self.gaussian
        dtypes = {each.dtype for each in (padded, params, *module.entropy_parameters.parameters())}
        self._is_stock = len(dtypes) == 1 and all(map(is_stock, parts))

    def encode(self) -> bytes:
        """Quantise the latents, and return their string."""
        fronts: list[tuple[Tensor, Tensor]] = []

        def keep(latents: Tensor, scales: Tensor, means: Tensor) -> Tensor:
            fronts.append((symbols := self.quantize(latents, means), scales))
            return symbols

        self._sweep(keep)
        # No front depends on the tables of those before it, so all are looked up and coded at once.
        symbols, scales = map(torch.cat, zip(*fronts, strict=True))
        indexes = _listed(self.indexes(scales))
        return ans.RansEncoder().encode_with_indexes(_listed(symbols), indexes, *self._tables())

    def decode(self, string: bytes) -> None:
        """Fill in the latents from their string."""
        decoder, tables = ans.RansDecoder(), self._tables()
        decoder.set_stream(string)

        def read(latents: Tensor, scales: Tensor, means: Tensor) -> Tensor:
            symbols = decoder.decode_stream(_listed(self.indexes(scales)), *tables)
            return torch.from_numpy(np.array(symbols, np.int32)).to(means.device).view_as(means)

        self._sweep(read)

    def merge(self, params: Tensor, context: Tensor) -> Tensor:
        return torch.cat((params, context), dim=1)

    def indexes(self, scales: Tensor) -> Tensor:
        return self.gaussian.build_indexes(scales)

    def quantize(self, latents: Tensor, means: Tensor) -> Tensor:
        return self.gaussian.quantize(latents, "symbols", means)

    def dequantize(self, symbols: Tensor, scales: Tensor, means: Tensor) -> Tensor:
        return self.gaussian.dequantize(symbols, means)

    def _tables(self) -> list[Any]:
        tables = self.gaussian.quantized_cdf, self.gaussian.cdf_length, self.gaussian.offset
        return [table.tolist() for table in tables]

    def _sweep(self, code: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        """Predict each front from those before it, and put in the symbols that `code` gives."""
        context, (_, channels, rows, columns) = self.module.context_prediction, self.padded.shape
        side = context.weight.shape[-1]
        reach, seen = side // 2, side**2 // 2  # the taps before the centre, in raster order
        weight = (context.weight.flatten(2)[..., :seen] * context.mask.flatten(2)[..., :seen]).mT
        weight = weight.flatten(1)
        count_skipped((context.weight.numel() - weight.numel()) * self.params[0, 0].numel())
        taps = torch.arange(seen, device=weight.device)
        taps = (taps // side - reach) * columns + taps % side - reach
        # With a row for each position, a front is a few whole rows.
        latents = self.padded[0].permute(1, 2, 0).reshape(-1, channels).contiguous()
        params = F.pad(self.params[0], [reach] * 4).flatten(1).T.contiguous()[..., None, None]
        rounding = rounding_in_force() if self.params[0, 0].numel() > _FEW_POSITIONS else None
        with without_promoting() if self._is_stock else contextlib.nullcontext():
            for front in _fronts(rows, columns, reach, weight.device):
                around = F.embedding(front[:, None] + taps, latents).flatten(1)
                predicted = _linear(around, weight, context.bias)[..., None, None]
                merged = self.merge(params.index_select(0, front), predicted)
                scales, means = self.module.entropy_parameters(merged).flatten(1).chunk(2, 1)
                if rounding:
                    means = rounding(means / _MEANS_STEP) * _MEANS_STEP
                symbols = code(latents.index_select(0, front), scales, means)
                latents.index_copy_(0, front, self.dequantize(symbols, scales, means))
        self.padded[0] = latents.T.view(channels, rows, columns)


def _fronts(rows: int, columns: int, reach: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return each front's positions from the top down, as flat indexes into the padded latents."""
    row, column = torch.arange(reach, rows - reach)[:, None], torch.arange(reach, columns - reach)
    steps, order = (column + (reach + 1) * row).flatten().sort(stable=True)
    sizes = steps.unique_consecutive(return_counts=True)[1].tolist()
    return (row * columns + column).flatten()[order].to(device).split(sizes)


def _listed(values: Tensor) -> list[int]:
    return values.flatten().tolist()


class _RasterScanFronts(_Fronts):
    def merge(self, params: Tensor, context: Tensor) -> Tensor:
        return self.module.merge(params, context)


class _VariableRateFronts(_Fronts):
    """The loop of `mbt2018-vbr`, whose second stage quantises with a step of 1 / gain."""

    def __init__(
        self, module: Any, padded: Tensor, params: Tensor, gain: Tensor, step: Tensor, stage: int
    ) -> None:
        super().__init__(module, padded, params)
        self.gain, self.step, self.is_scaled = gain, step, stage == 2
        self.bias = None
        if self.is_scaled and module.scl2ctx:
            self.bias = module.scale_to_context(gain.view(1, 1))[..., None, None]

    def merge(self, params: Tensor, context: Tensor) -> Tensor:
        return super().merge(params, context if self.bias is None else context + self.bias)

    def indexes(self, scales: Tensor) -> Tensor:
        return super().indexes(scales * self.gain)

    def quantize(self, latents: Tensor, means: Tensor) -> Tensor:
        if not self.is_scaled:
            return super().quantize(latents, means)
        return self.gaussian.quantize((latents - means) * self.gain, "symbols")

    def dequantize(self, symbols: Tensor, scales: Tensor, means: Tensor) -> Tensor:
        if not self.is_scaled:
            return super().dequantize(symbols, scales, means)
        values = symbols.to(means.dtype)
        if not self.module.no_quantoffset and self.module.ste_recursive:
            spread = self.gaussian.lower_bound_scale(scales * self.gain)
            offsets = self.module.QuantABCD(torch.stack([spread, self.gain.expand_as(spread)], -1))
            values = values - values.sign() * offsets[..., 0]
        return values * self.step + means


def _joint_loop(method: str, model: Any, *args: Any, **kwargs: Any) -> bytes | None:
    """Stand in for CompressAI's `_compress_ar` or `_decompress_ar`, with its arguments."""
    given = inspect.signature(getattr(type(model), method)).bind(model, *args, **kwargs).arguments
    inputs = model, given["y_hat"], given["params"][..., : given["height"], : given["width"]]
    rate = [given[name] for name in ("scale", "rescale", "stage") if name in given]
    fronts = _VariableRateFronts(*inputs, *rate) if "stage" in given else _Fronts(*inputs)
    if method == "_compress_ar":
        return fronts.encode()
    fronts.decode(given["y_string"])
    return None


def _compress_raster(codec: Any, y: Tensor, ctx_params: Tensor) -> dict[str, Any]:
    padded = F.pad(y, [codec.padding] * 4)
    images = zip(padded.split(1), ctx_params.split(1), strict=True)
    strings = [[_RasterScanFronts(codec, *image).encode()] for image in images]
    shape = y.shape[2:] if _SHAPE_LACKS_CHANNELS else y.shape[1:]
    return {"strings": strings, "y_hat": F.pad(padded, [-codec.padding] * 4), "shape": shape}


def _decompress_raster(
    codec: Any, strings: Any, shape: Any, ctx_params: Tensor, **_: Any
) -> dict[str, Any]:
    (y_strings,) = strings
    sides = [side + 2 * codec.padding for side in shape[-2:]]
    padded = ctx_params.new_zeros(len(y_strings), codec.context_prediction.in_channels, *sides)
    for string, *image in zip(y_strings, padded.split(1), ctx_params.split(1), strict=True):
        _RasterScanFronts(codec, *image).decode(string)
    return {"y_hat": F.pad(padded, [-codec.padding] * 4)}


_JOINT = {name: functools.partial(_joint_loop, name) for name in ("_compress_ar", "_decompress_ar")}
_REPLACEMENTS: dict[type, dict[str, Any]] = {
    JointAutoregressiveHierarchicalPriors: _JOINT,
    JointAutoregressiveHierarchicalPriorsVbr: _JOINT,
    RasterScanLatentCodec: {"compress": _compress_raster, "decompress": _decompress_raster},
}
