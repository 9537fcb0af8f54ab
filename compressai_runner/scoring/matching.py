"""Finds the setting at which a standard codec gives an image a certain rate."""

import bisect
import functools

from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.codecs.sources import is_standard
from compressai_runner.codecs.standard.base import Scale
from compressai_runner.codecs.standard.registry import Source, standard_codecs
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium


def matched(
    source: str, pixels: Tensor, bpp: float, medium: Medium = IMAGES
) -> tuple[Codec, Encoded] | None:
    """Code an image with a standard codec, at the setting whose file is nearest to a rate.

    The search is a bisection, of at most ten encodes. A rate beyond the codec's reach gives its
    first or last setting. A source from somebody else's file must pass `runs_programs` first.

    Args:
        source: One rate point's source, such as `avif:20:tune=psnr`. Its options are kept.
        pixels: The image, as a tensor of (channels, height, width).
        bpp: The rate to come near.
        medium: The image's medium, which the codec must have been measured in.

    Returns:
        The codec at that setting, and its file. None if the source is no standard image codec, or
            if the range of its setting is not known.

    Raises:
        InputError: If the source cannot be opened, or the codec cannot take the image.
    """
    if not is_standard(source):
        return None
    first = standard_codecs(source)[0]
    if not isinstance(scale := getattr(first, "scale", None), Scale):
        return None
    _, height, width = pixels.shape
    first.check_size(width, height)
    parts, steps, wanted = Source.split(source), scale.steps(), bpp * width * height / 8

    @functools.cache
    def coded(setting: float) -> tuple[Codec, Encoded]:
        (codec,) = standard_codecs(str(parts._replace(numbers=str(setting))))
        codec.medium = medium
        return codec, codec.encode(pixels)

    def size(setting: float) -> int:
        return len(coded(setting)[1].data)

    above = bisect.bisect_left(steps, wanted, key=size)
    return coded(min(steps[max(above - 1, 0) : above + 1], key=lambda s: abs(size(s) - wanted)))
