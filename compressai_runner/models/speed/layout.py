"""Uses channels_last activations, but only inside blocks of torch's and CompressAI's layers.

Other people's code expects the contiguous layout. With channels_last their `view` fails, and on a
CPU the backward pass of their strided 1x1 convolution can corrupt the heap. So a block converts its
output back.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)
# Of CompressAI, only the modules of 1.2.8, on which our shortcuts are tested. What later releases
# add, such as TCM and its attention, is tried as a user's code is.
_STOCK_MODULES = re.compile(
    r"(torch\.nn\.modules|compressai_runner\.models)\..*"
    r"|compressai\.(entropy_models|latent_codecs|ops|\w+\.pointcloud)\..*"
    r"|compressai\.layers\.(basic|gdn|layers)"
    r"|compressai\.models\.(base|google|sensetime|vbr|video\.google|waseda)"
)


def is_stock_code(definition: Any) -> bool:
    """Return whether a class or function is torch's, a built-in model's or CompressAI 1.2.8's."""
    return bool(_STOCK_MODULES.fullmatch(getattr(definition, "__module__", None) or ""))


def is_stock(module: nn.Module) -> bool:
    """Return whether the module's class is stock code."""
    return is_stock_code(type(module))


def is_hooked(module: nn.Module) -> bool:
    """Return whether the module has a forward hook, which torch has no public way to tell."""
    return bool(module._forward_hooks or module._forward_pre_hooks)  # noqa: SLF001


def is_known(module: nn.Module) -> bool:
    """Return whether this module, apart from its children, runs only stock code."""
    return is_stock(module) and not is_hooked(module) and "forward" not in vars(module)


def is_block(module: nn.Module) -> bool:
    """Return whether the module maps one image-like tensor to one, and gains from channels_last."""
    simple = isinstance(module, nn.Sequential) or type(module).__name__.endswith("Block")
    if not (simple or type(module).__module__ == "compressai.layers.layers"):
        return False
    layers = [layer for layer in module.modules() if not list(layer.children())]
    return (
        all(map(is_known, module.modules()))
        and isinstance(layers[0], _CONVOLUTIONS)  # so the input is not changed in place
        and sum(isinstance(layer, _CONVOLUTIONS) for layer in layers) > 1
    )


def is_channels_last(x: Tensor) -> bool:
    """Return whether `x` is channels_last and not also contiguous.

    A tensor with a single pixel or channel is in both layouts at once, and counts as contiguous.
    """
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def channels_last(x: Tensor) -> Tensor:
    """Return `x` in the channels_last memory format."""
    return x.contiguous(memory_format=torch.channels_last)


def block(module: Any, x: Tensor) -> Tensor:
    """Run a block in channels_last, converting a contiguous input and converting the output back.

    Only the input is converted, so the weights and the optimiser state keep their layout.
    """
    if x.ndim != 4 or is_channels_last(x):
        return type(module).forward(module, x)
    return type(module).forward(module, channels_last(x)).contiguous()


def pixel_shuffle(layer: Any, x: Tensor) -> Tensor:
    """Run a `PixelShuffle` layer, and keep the output channels_last if the input is.

    On a GPU, torch's own would return to the contiguous layout in the middle of a block.
    """
    output = type(layer).forward(layer, x)
    return channels_last(output) if is_channels_last(x) else output
