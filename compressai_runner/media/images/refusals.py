"""Refuses files that would lose a band or most of their precision as 8-bit RGB."""

from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

from compressai_runner.support.errors import InputError

LARGEST = "the largest sample that the sensor gives, such as 4095"
_RANGES = {"i": "[-2000, 3000]", "f": "[0.0, 1.0]"}


class OtherSamples(InputError):
    """A file's bands or samples are not those that `channels` and `peak` describe."""


def cure(channels: int | None = None, peak: str | None = None) -> str:
    """Word the keys to set, for a run and for `evaluate`."""
    keys = {"channels": f"={channels}"} if channels else {}
    if peak:
        keys["peak"] = f" to {peak}"
    settings = " and ".join(f"task.{key}{value}" for key, value in keys.items())
    return f"Set {settings} (in `evaluate`, {' and '.join(f'--{key}' for key in keys)})"


def check_white(dtype: np.dtype, bands: int) -> None:
    """Raise OtherSamples if samples of this type have no known white."""
    if dtype.kind in "if" or dtype.itemsize > 2:
        found = "its samples are floats, signed or of 32 bits, so white is unknown"
        keys = cure(bands, f"their range, such as {_RANGES.get(dtype.kind, '[0, 100000]')}")
        raise OtherSamples(f"{found}. {keys}. If it is a photo, save it as a PNG of 8 or 16 bits")


def check_alpha(rgba: np.ndarray, tags: Any) -> None:
    """Raise OtherSamples if what a TIFF calls alpha is a band. Many programs label a fourth one so.

    Unlike a mask, a band is seldom opaque or clear, and it has its edges where the colours do.
    """
    part = rgba[:: 1 + len(rgba) // 512].astype(np.float32)
    if np.isin(part[..., 3], (0, 255)).mean() > 0.05:
        return
    edges = np.abs(np.diff(part, axis=1)).reshape(-1, 4)
    colours, alpha = edges[:, :3].sum(1), edges[:, 3]
    # Unrelated edges correlate by 1 / sqrt(count) or so.
    least = max(0.1, 5 / max(len(edges), 1) ** 0.5)
    if least < 1 and colours.std() * alpha.std() and np.corrcoef(colours, alpha)[0, 1] > least:
        bits = int(np.max(tags.get(Tag.BitsPerSample, 8)))
        raise lost_bands(tags.get(Tag.SamplesPerPixel, 4), bits)


def check_precision(colours: np.ndarray, white: int, bands: int) -> None:
    """Raise OtherSamples if gray or RGB samples use too little of their range for 8 bits.

    That is how 10 to 14 bits are stored in 16, at times with an offset or with marks in white. A
    photo reaches more than a quarter of white, and nearly all have more contrast than a twelfth.
    """
    step = 1 + len(colours) // 512
    part = colours[::step, ::step]
    part = part[(part > 0) & (part < white)].astype(np.int64)
    if not (part * 255 % white).any():  # it was made of 8 bits, and loses nothing
        return
    low, high = np.percentile(part, [1, 99]).round().astype(int)
    if colours.min() < (most := colours.max()) <= white // 4:
        low, high = int(colours.min()), int(most)
    elif low == high or (high - low if colours.shape[2] == 1 else high) > white // 12:
        return
    levels = round(255 * high / white) - round(255 * low / white) + 1
    found = f"nearly all of its samples are from {low} to {high} of {white}"
    raise OtherSamples(f"{found}, so 8 bits would leave {levels} levels. {cure(bands, LARGEST)}")


def lost_bands(count: int, bits: int) -> OtherSamples:
    """Return the error for a file of bands that are not those of a photo."""
    found = f"it has {count} bands, which RGB cannot hold"
    return OtherSamples(f"{found}. {cure(count, LARGEST if bits > 8 else None)}")
