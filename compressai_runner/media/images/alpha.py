"""Takes a photo's alpha apart from its colours, and removes the colours that it hides."""

from typing import Any

import numpy as np
from PIL import Image

from compressai_runner.media.images import bands


def keyed_alpha(image: Any) -> Image.Image | None:
    """Return the alpha of a PNG that marks one colour as clear. Call it before the image is loaded.

    Pillow compares that colour with its own 8-bit samples, so it can miss it at other depths.
    """
    is_keyed = image.format == "PNG" and image.mode != "P" and "transparency" in image.info
    if not is_keyed or image.fp is None:
        return None
    is_visible = bands.decoded(image.fp)[..., -1] > 0
    return Image.fromarray(is_visible.astype(np.uint8) * 255)


def filled(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    """Replace each RGB pixel whose alpha is 0 with a blur of the nearest visible ones.

    One flat colour would make an edge, which costs bits and rings into the visible pixels.
    """
    visible = alpha.point(lambda value: 255 if value else 0)
    if visible.getbbox() is None:
        return Image.new("RGB", colours.size)
    if visible.getextrema()[0] == 255:
        return colours
    half = Image.merge("RGBA", [*colours.split(), visible]).reduce(2)  # which weighs by alpha
    behind = filled(half.convert("RGB"), half.getchannel("A"))
    return Image.composite(colours, behind.resize(colours.size, Image.Resampling.BILINEAR), visible)
