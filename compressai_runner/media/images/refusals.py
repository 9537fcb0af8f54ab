"""Refuses files that would lose a band or most of their precision as 8-bit RGB."""

from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

from compressai_runner.support.errors import InputError

_UNSPECIFIED, _SIGNED, _FLOAT = 0, 2, 3  # values of a TIFF's tags
_LARGEST = "the largest sample that the sensor gives, such as 4095"
_RANGES = {_SIGNED: "[-2000, 3000]", _FLOAT: "[0.0, 1.0]"}


class OtherSamples(InputError):
    """A file's bands or samples are not those that `channels` and `peak` describe."""


def cure(channels: int | None = None, peak: str | None = None) -> str:
    """Word the keys to set, for a run and for `evaluate`."""
    keys = {"channels": f"={channels}"} if channels else {}
    keys |= {"peak": f" to {peak}"} if peak else {}
    settings = " and ".join(f"task.{key}{value}" for key, value in keys.items())
    return f"Set {settings} (in `evaluate`, {' and '.join(f'--{key}' for key in keys)})"


def check_tiff(tags: Any) -> None:
    """Raise OtherSamples if a TIFF's tags show bands beyond colour and alpha, or no known white."""
    bits = int(np.max(tags.get(Tag.BitsPerSample, 1)))
    kind = int(np.max(tags.get(Tag.SampleFormat, 1)))
    extra = np.atleast_1d(tags.get(Tag.ExtraSamples, ()))
    if kind > 1 or bits > 16:
        found = "its samples are floats, signed or of 32 bits, so white is unknown"
        example = _RANGES.get(kind, "[0, 100000]")
        keys = cure(_bands(tags), f"their range, such as {example}")
        raise OtherSamples(f"{found}. {keys}. If it is a photo, save it as a PNG of 8 or 16 bits")
    if _UNSPECIFIED in extra or len(extra) > 1:
        raise lost_bands(_bands(tags), bits)


def check_pages(image: Any) -> None:
    """Raise OtherSamples if a gray TIFF goes on with a page like its first, as bands are saved."""
    if len(image.getbands()) > 1 or image.mode in ("1", "P") or not image.is_animated:
        return
    first, place, count = (image.size, image.mode), image.tell(), image.n_frames
    image.seek(1)
    second = image.size, image.mode
    image.seek(place)
    if first == second and not place:
        found = f"it has {count} pages, of which only the first would be kept"
        keys = cure(count, None if image.mode == "L" else _LARGEST)
        raise OtherSamples(f"{found}. Save each image by itself. If they are bands: {keys}")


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
        raise lost_bands(_bands(tags), int(np.max(tags.get(Tag.BitsPerSample, 8))))


def check_precision(samples: np.ndarray, white: int, bands: int) -> None:
    """Raise OtherSamples if the samples use so little of their range that 8 bits would ruin them.

    That is how 10 to 14 bits are stored in 16. A photo reaches more than a quarter of white.
    """
    least, most = int(samples.min()), int(samples.max())
    if least < most <= white // 4:
        levels = round(255 * most / white) - round(255 * least / white) + 1
        found = f"its samples reach only {most} of {white}, so 8 bits would leave {levels} levels"
        raise OtherSamples(f"{found}. {cure(bands, _LARGEST)}")


def lost_bands(count: int, bits: int) -> OtherSamples:
    """Return the error for a file of bands that are not those of a photo."""
    found = f"it has {count} bands, which RGB cannot hold"
    return OtherSamples(f"{found}. {cure(count, _LARGEST if bits > 8 else None)}")


def _bands(tags: Any) -> int:
    return tags.get(Tag.SamplesPerPixel, 1)
