"""Faster implementations of CompressAI's layers for training, called forms here.

A form replaces `forward` on one instance and owns no weights, so state dicts do not change. Outside
training a layer runs its own code, so scores are those of stock CompressAI. A form returns a
channels_last tensor only if its input was one, and only `layout.block` converts to that layout.
As stand-ins for the layers' methods, forms call the private methods that those do.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from compressai.entropy_models import EntropyBottleneck
from compressai.layers import GDN, MaskedConv2d
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from compressai_runner.models.speed import layout
from compressai_runner.models.speed.layout import channels_last, is_channels_last
from compressai_runner.support.patching import patched
from compressai_runner.support.products import linear

FastForward = Callable[..., Any]

# 3 channels of 2x2 pixels make 12, which is padded because tensor cores need a multiple of 8.
_PACKED, _PADDED = 12, 16
# `rgb_in` and `rgb_out` nearly double the arithmetic, which pays off only on tensor cores.
PACKING_DEVICES = ("cuda",)


def subsampling(layer: Any, x: Tensor) -> Tensor:
    """Compute a strided 1x1 convolution by slicing the input and convolving without a stride.

    On a CPU, the strided one's backward pass can corrupt the heap if its input is channels_last.
    """
    rows, columns = layer.stride
    picked = x[..., ::rows, ::columns]
    picked = channels_last(picked) if is_channels_last(x) else picked.contiguous()
    return F.conv2d(picked, layer.weight, layer.bias, groups=layer.groups)


def masked_convolution(layer: Any, x: Tensor) -> Tensor:
    """Compute a masked convolution without changing `weight`.

    CompressAI's own `forward` gives `weight` new memory at each call, which a CUDA graph cannot
    replay.
    """
    return layer._conv_forward(x, layer.weight * layer.mask, layer.bias)  # noqa: SLF001


def _packed_kernel(weight: Tensor) -> Tensor:
    """Rewrite a 5x5 kernel over RGB as a 3x3 kernel over 2x2 blocks of pixels."""
    packed = F.pixel_unshuffle(F.pad(weight, (0, 1, 0, 1)), 2)
    return F.pad(packed, (0, 0, 0, 0, 0, _PADDED - _PACKED))


def rgb_in(layer: Any, x: Tensor) -> Tensor:
    """Compute a 5x5 convolution of stride 2 from 3 channels as a 3x3 one from 16 channels.

    The GPU kernels for 3 channels are slow.
    """
    if not is_channels_last(x) or x.shape[2] % 2 or x.shape[3] % 2:
        return type(layer).forward(layer, x)
    blocks = F.pad(F.pixel_unshuffle(x, 2), (0, 0, 0, 0, 0, _PADDED - _PACKED))
    return F.conv2d(channels_last(blocks), _packed_kernel(layer.weight), layer.bias, padding=1)


def rgb_out(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute a transposed convolution to 3 channels as a plain one to 16 and a pixel shuffle."""
    if not is_channels_last(x) or args or kwargs:
        return type(layer).forward(layer, x, *args, **kwargs)
    kernel = _packed_kernel(layer.weight).flip(2, 3).transpose(0, 1)
    image = F.pixel_shuffle(F.conv2d(x, kernel, padding=1)[:, :_PACKED], 2)
    # Adding the bias last makes the sum float32: bf16 has too few bits for a pixel near white.
    return image if layer.bias is None else image + layer.bias[:, None, None]


class _UpToRgb(torch.autograd.Function):
    """Packs the pixels as `rgb_out` does, but only in the forward pass, which is slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        kernel = _packed_kernel(weight)[:, :_PACKED].flip(2, 3).transpose(0, 1)
        return F.pixel_shuffle(F.conv2d(x, kernel, padding=1).contiguous(), 2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        upstream = channels_last(upstream)
        at_x = F.conv2d(upstream, weight, stride=2, padding=2)
        if not ctx.needs_input_grad[1]:
            return at_x, None
        return at_x, conv2d_weight(upstream, weight.shape, x, stride=2, padding=2)


def bias_apart(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute a convolution from RGB, or a transposed one, and only then add its bias.

    On a CPU, these are slow to find the bias's gradient themselves.
    """
    if not is_channels_last(x) or args or kwargs or torch.is_autocast_enabled("cpu"):
        return type(layer).forward(layer, x, *args, **kwargs)
    if not layer.transposed:
        y = layer._conv_forward(x, layer.weight, None)  # noqa: SLF001
    elif _doubles_to_rgb(layer):
        y = _UpToRgb.apply(x, layer.weight)
    else:
        sizes = layer.stride, layer.padding, layer.output_padding
        y = F.conv_transpose2d(x, layer.weight, None, *sizes, layer.groups, layer.dilation)
    return y if layer.bias is None else y.add_(layer.bias[:, None, None])


class _Normalise(torch.autograd.Function):
    """Computes GDN on a matrix with one row of channels for each pixel.

    It saves two activations for the backward pass, where autograd saves three, and makes fewer
    passes over them. That matters because these are the model's largest activations.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, inverse: bool) -> Tensor:
        norm = linear(x * x, gamma, beta)
        gain = norm.sqrt_() if inverse else norm.rsqrt_()
        ctx.save_for_backward(x, gamma, gain)
        ctx.inverse = inverse
        return x * gain

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gamma, gain = ctx.saved_tensors
        direct = upstream * gain
        # The gradient at the norm is `half * slope`.
        if ctx.inverse:
            slope, half = (upstream * x).div_(gain), 0.5
        else:
            slope, half = (direct * x).mul_(gain).mul_(gain), -0.5
        at_x = direct.addcmul_(x, linear(slope, gamma.T), value=2 * half)
        if not any(ctx.needs_input_grad[1:]):
            return at_x, None, None, None
        return at_x, half * (slope.T @ (x * x)), half * slope.sum(0), None


def gdn(layer: Any, x: Tensor) -> Tensor:
    """Compute GDN with a cheaper backward pass, if the input is channels_last."""
    if not is_channels_last(x):
        return type(layer).forward(layer, x)
    gamma, beta = layer.gamma_reparam(layer.gamma), layer.beta_reparam(layer.beta)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    pixels = x.permute(0, 2, 3, 1)
    rows = pixels.reshape(-1, x.shape[1]).to(dtype)
    rows = _Normalise.apply(rows, gamma.to(dtype), beta.to(dtype), layer.inverse)
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


def bottleneck(layer: Any, x: Tensor, training: bool | None = None) -> tuple[Tensor, Tensor]:
    """Compute `EntropyBottleneck.forward` without waiting for the GPU.

    CompressAI's own keeps its permutation in a tensor, and waits for the device to read it.
    """
    by_channel = x.transpose(0, 1)
    values = by_channel.reshape(x.shape[1], 1, -1).contiguous()
    mode = "noise" if training or training is None else "dequantize"
    values = layer.quantize(values, mode, layer._get_medians())  # noqa: SLF001
    likelihood = layer._likelihood(values)[0]  # noqa: SLF001
    if layer.use_likelihood_bound:
        likelihood = layer.likelihood_lower_bound(likelihood)
    values, likelihood = (t.reshape(by_channel.shape).transpose(0, 1) for t in (values, likelihood))
    return values.contiguous(), likelihood.contiguous()


def cumulative(layer: Any, x: Tensor, stop_gradient: bool) -> Tensor:
    """Compute `_logits_cumulative`, with its 3x3 products as broadcasts under `torch.compile`.

    The compiler can then fuse all the layers into one kernel.
    """
    if not torch.compiler.is_compiling():
        return EntropyBottleneck._logits_cumulative(layer, x, stop_gradient)  # noqa: SLF001

    def held(parameter: Tensor) -> Tensor:
        return parameter.detach() if stop_gradient else parameter

    for depth, matrix in enumerate(layer.matrices):
        x = (F.softplus(held(matrix)).unsqueeze(3) * x.unsqueeze(1)).sum(2)
        x = x + held(layer.biases[depth])
        if depth < len(layer.factors):
            x = x + held(layer.factors[depth]).tanh() * x.tanh()
    return x


def _halves_rgb(layer: Any, channels: int) -> bool:
    shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    plain = layer.groups == 1 and layer.padding_mode == "zeros"
    return plain and channels == 3 and shape == ((5, 5), (2, 2), (2, 2), (1, 1))


def _doubles_to_rgb(layer: Any) -> bool:
    return _halves_rgb(layer, layer.out_channels) and layer.output_padding == (1, 1)


def _form_for_convolution(layer: Any) -> FastForward | None:
    is_pointwise = (layer.kernel_size, layer.padding) == ((1, 1), (0, 0))
    if is_pointwise and layer.stride != (1, 1) and not layer.transposed:
        return subsampling
    packs = layer.weight.device.type in PACKING_DEVICES
    on_a_cpu = bias_apart if layer.weight.is_cpu else None
    if layer.transposed:
        return rgb_out if packs and _doubles_to_rgb(layer) else on_a_cpu
    if _halves_rgb(layer, layer.in_channels):
        return rgb_in if packs else on_a_cpu
    return None


def form_for(layer: Any) -> FastForward | None:
    """Return the faster replacement for a layer's `forward`, or None if there is none.

    A layer gets one only if its `forward` is the one that the replacement was tested against.
    """
    if "forward" in vars(layer):
        return None
    if type(layer) in (nn.Conv2d, nn.ConvTranspose2d):
        return _form_for_convolution(layer)
    if layout.is_block(layer):
        # On a CPU, a few layers do not repay converting the wide input of a 1x1 convolution.
        first, *others = (each for each in layer.modules() if hasattr(each, "kernel_size"))
        is_slight = first.weight.is_cpu and first.kernel_size == (1, 1) and len(others) < 3
        return None if is_slight else layout.block
    forms: dict[Any, FastForward] = {
        GDN.forward: gdn,
        MaskedConv2d.forward: masked_convolution,
        EntropyBottleneck.forward: bottleneck,
        nn.PixelShuffle.forward: layout.pixel_shuffle,
    }
    return forms.get(type(layer).forward)


def _in_training(form: FastForward, layer: Any, *args: Any, **kwargs: Any) -> Any:
    # The masked form gives the same results, and validation must not reallocate the weight either.
    always = form is masked_convolution
    return (form if layer.training or always else type(layer).forward)(layer, *args, **kwargs)


@contextlib.contextmanager
def fast_forms(models: Iterable[nn.Module]) -> Iterator[None]:
    """Patch the models' layers with their faster implementations inside the block."""
    with contextlib.ExitStack() as undo:
        # Choose all the forms before patching any, since a patched layer fails `is_known`.
        forms = {layer: form_for(layer) for model in models for layer in model.modules()}
        for layer, form in forms.items():
            if form:
                method = functools.partial(_in_training, form, layer)
                undo.enter_context(patched(layer, "forward", method))
            if type(layer) is EntropyBottleneck:
                method = functools.partial(cumulative, layer)
                undo.enter_context(patched(layer, "_logits_cumulative", method))
        yield
