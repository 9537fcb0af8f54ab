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
_LEGEND_HEIGHT = 34
_LEGEND_MIN_WIDTH = 256


def heat_map(values: Tensor, low: float, high: float, unit: str, colours: str) -> np.ndarray:
    """Draw `values` as an RGB heat map, above a bar that shows the scale. NaN is white."""
    colour_map = matplotlib.colormaps[colours].with_extremes(bad="white")
    height, width = values.shape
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


def bit_map(bits_per_pixel: Tensor) -> np.ndarray:
    """Draw the bits that each pixel costs, on a scale from 0 to the highest cost."""
    return heat_map(bits_per_pixel, 0, float(bits_per_pixel.max()), "bits per pixel", "viridis")


def feature_maps(latent: Tensor, bits: Tensor, count: int = 16) -> np.ndarray:
    """Draw a latent's costliest channels as a grid, each scaled by its own largest magnitude."""
    chosen = latent[bits.sum((1, 2)).argsort(descending=True)[:count]]
    chosen = chosen / chosen.abs().amax((1, 2), keepdim=True).clamp(min=1e-9)
    zoom = max(1, 192 // max(chosen.shape[1:]))
    tiles = F.pad(F.interpolate(chosen[None], scale_factor=zoom)[0], (0, 3, 0, 3), value=math.nan)
    columns = math.ceil(math.sqrt(len(tiles)))
    tiles = F.pad(tiles, (0, 0, 0, 0, 0, -len(tiles) % columns), value=math.nan)
    grid = torch.cat([torch.cat(list(row), dim=1) for row in tiles.split(columns)])
    unit = f"{len(chosen)} costliest channels, each to its own scale"
    return heat_map(grid, -1, 1, unit, "coolwarm")
