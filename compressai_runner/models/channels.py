"""Builds the stock image architectures for another number of channels than RGB's three."""

import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

from compressai_runner.config.components import MODELS
from compressai_runner.config.schema import as_spec

_RGB = 3
#: The second axis of each of these weights is the image's channels.
FIRST_LAYERS = ("g_a.0.weight", "g_a.0.conv1.weight", "g_a.colour_change")
#: The class or function that a config named, for each model that was built from one.
BUILT_BY: MutableMapping[nn.Module, Any] = weakref.WeakKeyDictionary()


def build_for_channels(spec: Any, key: str, channels: int) -> Any:
    """Build a model. If a config names a stock architecture, it gets this many channels.

    So does a subclass that keeps CompressAI's `forward`. Any other model is its author's to size.
    """
    if not isinstance(spec, str | Mapping):
        return MODELS.build(spec, key)
    spec = as_spec(spec)
    if channels != _RGB and MODELS.is_built_in(spec.get("type")):
        return MODELS.build({"channels": channels, **spec}, key)
    if isinstance(model := MODELS.build(spec, key), nn.Module):
        BUILT_BY[model] = MODELS.resolve(spec["type"], key)
    if channels == _RGB:
        return model
    is_stock = getattr(getattr(model, "forward", None), "__module__", "").startswith("compressai.")
    if is_stock and all(isinstance(getattr(model, n, None), nn.Sequential) for n in ("g_a", "g_s")):
        _replace_ends(model, channels)
    return model


def channels_in(weights: Mapping[str, Tensor]) -> int | None:
    """Return the channels of the images that these weights are for, if they show it."""
    firsts = (weights[key] for key in FIRST_LAYERS if key in weights)
    return next((weight.shape[1] for weight in firsts if weight.ndim > 1), None)


def _replace_ends(model: Any, channels: int) -> None:
    """Replace the convolutions that read the image, and the one that writes it."""
    first = model.g_a[0]
    # A residual block reads the image twice.
    readers = [(first, "conv1"), (first, "skip")] if hasattr(first, "conv1") else [(model.g_a, "0")]
    if any(getattr(getattr(*place), "in_channels", None) != _RGB for place in readers):
        return
    kinds = nn.Conv2d, nn.ConvTranspose2d
    name, last = [(n, m) for n, m in model.g_s.named_modules() if isinstance(m, kinds)][-1]
    ends = [*(getattr(*place) for place in readers), last]
    # A subclass's own kind of layer cannot be rebuilt, and one from RGB to RGB would lose bands.
    if any(type(e) not in kinds or e.in_channels == e.out_channels == _RGB for e in ends):
        return
    for owner, reader in readers:
        layer = getattr(owner, reader)
        setattr(owner, reader, _resized(layer, channels, layer.out_channels))
    # Before a pixel shuffle, it has several outputs for each channel.
    outputs = last.out_channels // _RGB * channels
    model.g_s.set_submodule(name, _resized(last, last.in_channels, outputs))


def _resized(layer: Any, inputs: int, outputs: int) -> nn.Module:
    names = ["kernel_size", "stride", "padding", "dilation", "padding_mode"]
    if layer.transposed:
        names.append("output_padding")
    settings = {name: getattr(layer, name) for name in names}
    return type(layer)(inputs, outputs, bias=layer.bias is not None, **settings)
