"""Each layer that has a fast form, and how to hold the form against the original."""

import copy

import torch
from compressai.entropy_models import EntropyBottleneck
from compressai.layers import GDN, CheckerboardMaskedConv2d, MaskedConv2d, ResidualBlockUpsample
from compressai.models.utils import conv, deconv
from torch import nn

from compressai_runner.models.speed import fast, layout

LAYERS = {
    "gdn": (lambda: GDN(5), 5, fast.gdn),
    "inverse gdn": (lambda: GDN(5, inverse=True), 5, fast.gdn),
    "rgb in": (lambda: conv(3, 7), 3, fast.rgb_in),
    "rgb out": (lambda: deconv(7, 3), 7, fast.rgb_out),
    "rgb out, no bias": (lambda: nn.ConvTranspose2d(7, 3, 5, 2, 2, 1, bias=False), 7, fast.rgb_out),
    "reflecting": (lambda: nn.Conv2d(3, 4, 5, 2, 2, padding_mode="reflect"), 3, None),
    "strided 1x1": (lambda: nn.Conv2d(3, 4, 1, (2, 3)), 3, fast.subsampling),
    "block": (lambda: nn.Sequential(conv(3, 4), GDN(4), deconv(4, 3)), 3, layout.block),
    "residual block": (lambda: ResidualBlockUpsample(4, 4), 4, layout.block),
    "masked": (lambda: MaskedConv2d(4, 6, 5, padding=2), 4, fast.masked_convolution),
    "checkerboard": (lambda: CheckerboardMaskedConv2d(4, 6, 5), 4, fast.masked_convolution),
    "bottleneck": (lambda: EntropyBottleneck(4), 4, fast.bottleneck),
}


def perturbed(layer):
    with torch.no_grad():
        for parameter in layer.double().parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return layer


def outputs_and_gradients(layer, x):
    torch.manual_seed(1)
    outputs = layer(x := x.clone().requires_grad_())
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum((y * torch.randn(y.shape).to(y)).sum() for y in outputs).backward()
    gradients = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    if hasattr(layer, "mask"):  # the original has gradients for weights that it zeroes again
        gradients["weight"] = gradients["weight"] * layer.mask
    return outputs, x.grad, gradients


def assert_form_is_right(name, size, device):
    make, channels, form = LAYERS[name]
    layer = perturbed(make()).to(device)
    original, x = copy.deepcopy(layer), torch.randn(2, channels, *size).double().to(device)
    assert fast.form_for(layer) is form
    x = x if form is layout.block else x.contiguous(memory_format=torch.channels_last)
    with fast.fast_forms([layer]):
        found = outputs_and_gradients(layer, x)
    torch.testing.assert_close(found, outputs_and_gradients(original, x), rtol=1e-9, atol=1e-9)
