"""Draws arrays of numbers as heat maps, each with its colour scale."""

import math

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from compressai_runner.media.images import stretching
from compressai_runner.media.samples import RGB8, SampleFormat

_ERROR_LEVELS = 48
_MOST_BITS = 10
_LEGEND_HEIGHT = 34
_LEGEND_MIN_WIDTH = 256


def heat_map(
    values: Tensor, low: float, high: float, unit: str, colours: str, logarithmic: bool = False
) -> np.ndarray:
    """Draw `values` as an RGB heat map, above a bar that shows the scale. NaN is white."""
    colour_map = matplotlib.colormaps[colours].with_extremes(bad="white")
    height, width = values.shape
    if logarithmic:
        scaled = ((values.float().clamp(min=low) / low).log() / math.log(high / low)).numpy()
    else:
        scaled = ((values.float() - low) / max(high - low, 1e-12)).numpy()
    full = max(width, _LEGEND_MIN_WIDTH)
    picture = Image.new("RGB", (full, height + _LEGEND_HEIGHT), "white")
    picture.paste(Image.fromarray(colour_map(scaled, bytes=True)))
    ramp = np.tile(np.linspace(0, 1, full), (10, 1))
    picture.paste(Image.fromarray(colour_map(ramp, bytes=True)), (0, height + 4))
    draw = ImageDraw.Draw(picture)
    labels = ((2, f"{low:.3g}", "la"), (full // 2, unit, "ma"), (full - 2, f"{high:.3g}", "ra"))
    for x, text, anchor in labels:
        draw.text((x, height + 16), text, fill="black", anchor=anchor, font_size=13)
    return np.array(picture)


def error_map(original: Tensor, decoded: Tensor, samples: SampleFormat = RGB8) -> np.ndarray:
    """Draw each pixel's RMS error, on a fixed scale so that steps and runs can be compared.

    Imagery often uses little of its range, so its scale follows the original's contrast.
    """
    error = (original.float() - decoded.float()).square().mean(0).sqrt()
    if samples == RGB8:
        return heat_map(error, 0, _ERROR_LEVELS, "RMS error, 8-bit levels", "inferno")
    low, high = stretching.limits(original)
    most = float((high - low).mean()) * _ERROR_LEVELS / RGB8.peak * samples.step
    return heat_map(error * samples.step, 0, most, "RMS error, in samples", "inferno")


def captioned(pixels: Tensor, text: str) -> Tensor:
    """Return an 8-bit RGB picture with a line of text below it, or as it is without text."""
    if not text:
        return pixels
    font = ImageFont.load_default(13)
    _, height, width = pixels.shape
    picture = Image.new("RGB", (max(width, int(font.getlength(text)) + 4), height + 20), "white")
    picture.paste(Image.fromarray(pixels.permute(1, 2, 0).numpy()))
    ImageDraw.Draw(picture).text((2, height + 2), text, fill="black", font=font)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def bit_map(bits_per_pixel: Tensor, samples: SampleFormat = RGB8) -> np.ndarray:
    """Draw the bits that each pixel costs, on a fixed scale so that steps and runs can be compared.

    The scale is logarithmic, so that it suits low and high rates alike. It reaches further for
    imagery with more bits than photos.
    """
    high = _MOST_BITS * max(1, round(samples.channels * samples.depth / 24))
    unit = "bits per pixel, log scale"
    return heat_map(bits_per_pixel, high / 1000, high, unit, "viridis", logarithmic=True)


def feature_maps(latent: Tensor, bits: Tensor, count: int = 16) -> np.ndarray:
    """Draw a latent's costliest channels as a grid, each scaled by its own largest magnitude."""
    chosen = latent[bits.sum((1, 2)).argsort(descending=True)[:count]]
    chosen = chosen / chosen.abs().amax((1, 2), keepdim=True).clamp(min=1e-9)
    unit = f"{len(chosen)} costliest channels, each to its own scale"
    return heat_map(_grid(chosen), -1, 1, unit, "coolwarm")


def tensor_map(tensor: Tensor, count: int = 16) -> np.ndarray | None:
    """Draw the channels of one image's tensor that vary most, on one scale. NaN is white.

    It takes (1, channels, height, width) or (1, height, width), and gives None for other shapes.
    """
    if tensor.ndim not in (3, 4) or len(tensor) != 1 or math.prod(tensor.shape[-2:]) == 1:
        return None
    planes = tensor.detach().float().cpu().reshape(-1, *tensor.shape[-2:])
    planes = planes.nan_to_num(math.nan, math.nan, math.nan)
    variance = planes.nan_to_num().var((1, 2))
    chosen = planes[variance.argsort(descending=True)[:count].sort().values]
    known = chosen[~chosen.isnan()]
    low, high = map(float, known.aminmax()) if len(known) else (0.0, 0.0)
    unit = f"{count} of {len(planes)} channels" if len(planes) > count else "value"
    if low < 0 < high:
        return heat_map(_grid(chosen), -max(-low, high), max(-low, high), unit, "coolwarm")
    return heat_map(_grid(chosen), low, high, unit, "viridis")


def _grid(planes: Tensor) -> Tensor:
    """Lay out planes in a square with NaN between them, and enlarge small ones."""
    zoom = max(1, 192 // max(planes.shape[1:]))
    tiles = F.pad(F.interpolate(planes[None], scale_factor=zoom)[0], (0, 3, 0, 3), value=math.nan)
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles = F.pad(tiles, (0, 0, 0, 0, 0, -len(tiles) % columns), value=math.nan)
    return torch.cat([torch.cat(list(row), dim=1) for row in tiles.split(columns)])
