"""Reads from a stored rate point how its standard codec was tuned, and what follows from that.

A result keeps its meaning when a codec's default changes, since its settings are read as they were
meant when it was written. They come from a file, so any value may have any type.
"""

import re
from collections.abc import Mapping
from typing import Any

from compressai_runner.curves.result.measures import NoBdRate
from compressai_runner.support.environment import expanded

# The tuning of each codec's points from before their sources named one, by the point's `codec`.
_EARLY_TUNING = {"AVIF": "perceptual", "JPEG 2000": "psnr", "x264": "psy", "x265": "psy"}
_NUMBER = r"\d+(?:\.\d+)?"
_FLATTERS = "which flatters what is compared with it"
_WORDS = {"AVIF": "avif", "HEVC": "hevc", "x264": "x264", "x265": "x265"}


def source_of(settings: Mapping[str, Any]) -> str | None:
    """Return the source that opens the codec which a stored point describes, if it is known."""
    source, codec = _text(settings, "source"), _text(settings, "codec")
    if not source and codec in ("JPEG", "WebP"):  # early curves give only these two keys
        quality = settings.get("quality")
        return f"{codec.lower()}:{quality}" if type(quality) in (int, float) else None
    if codec in _EARLY_TUNING and re.fullmatch(rf"\w+:{_NUMBER}", source):
        return f"{source}:tune={_EARLY_TUNING[codec]}"
    return expanded(source) or None


def check_tuned_for_psnr(name: str, settings: Mapping[str, Any]) -> None:
    """Raise NoBdRate for a codec that cannot be tuned for PSNR, unless its source accepts that."""
    if _text(settings, "codec") == "JPEG XL" and "untuned=true" not in _text(settings, "source"):
        raise NoBdRate(
            f"{name} cannot be tuned for PSNR here, {_FLATTERS}. "
            "Compare in another metric, or measure jxl:untuned=true to have a BD-rate all the same."
        )


def caveats(name: str, settings: Mapping[str, Any], published: bool = False) -> list[str]:
    """Return what the reader of a PSNR comparison should know about a curve, as sentences.

    Args:
        name: The curve's name, with which each sentence starts.
        settings: Those of one of its points.
        published: Whether it is a published curve.
    """
    codec, found = _text(settings, "codec"), re.search(r"[:,]tune=(\w+)", source_of(settings) or "")
    tune = found[1] if found else None
    if published and (word := name.split()[0]) in ("x264", "x265"):  # as the encoders tune
        codec, tune = word, "psy"
    if codec == "JPEG XL":
        return [f"{name} is not tuned for PSNR, {_FLATTERS}."]
    if codec == "JPEG 2000" and "bits" in settings:  # not a photo
        if settings.get("band_transform") == "none":
            return [f"{name} codes each band by itself, {_FLATTERS}. jpeg2000:klt=true does not."]
    elif codec == "JPEG 2000" and tune == "psnr":
        return [
            f"{name} uses the 9/7 wavelet and the colour transform, so it needs fewer bits than "
            "the published JPEG 2000 curve. jpeg2000:tune=ffmpeg codes as that curve did."
        ]
    if codec in _WORDS and tune not in (None, "psnr"):
        return [f"{name} is not tuned for PSNR, {_FLATTERS}. {_WORDS[codec]}:tune=psnr is."]
    return []


def _text(settings: Mapping[str, Any], key: str) -> str:
    return value if isinstance(value := settings.get(key), str) else ""
