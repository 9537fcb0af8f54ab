"""Where activations may be channels_last: inside blocks made of torch's and CompressAI's layers.

Other people's code expects the usual layout. In the fast one their `view` fails, and on a CPU
the backward pass of their strided 1x1 convolution can corrupt the heap. So it never leaves a block.
"""

from typing import Any

import torch
from torch import Tensor, nn

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d)


def is_known(module: nn.Module) -> bool:
    """Whether calling this one module runs no code but torch's and CompressAI's."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not hooked and type(module).__module__.startswith(("torch.nn.modules.", "compressai."))


def is_block(module: nn.Module) -> bool:
    """Whether it takes and gives one image-like tensor, and repays a change of layout."""
    simple = isinstance(module, nn.Sequential) or type(module).__name__.endswith("Block")
    if not (simple or type(module).__module__ == "compressai.layers.layers"):
        return False
    layers = [layer for layer in module.modules() if not layer._modules]
    return (
        all(map(is_known, module.modules()))
        and isinstance(layers[0], _CONVOLUTIONS)  # so the input is not changed in place
        and sum(isinstance(layer, _CONVOLUTIONS) for layer in layers) > 1
    )


def is_channels_last(x: Tensor) -> bool:
    """A single pixel or channel is in both layouts at once, and counts as in the usual one."""
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def block(module: Any, x: Tensor) -> Tensor:
    """The input alone decides the layout, so weights and optimiser state keep theirs."""
    if x.ndim != 4 or is_channels_last(x):
        return type(module).forward(module, x)
    return type(module).forward(module, channels_last(x)).contiguous()


def pixel_shuffle(layer: Any, x: Tensor) -> Tensor:
    """On a GPU, torch's own would end the layout in the middle of a block."""
    output = type(layer).forward(layer, x)
    return channels_last(output) if is_channels_last(x) else output
