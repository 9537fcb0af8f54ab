"""Checks that two video curves were measured with the same settings."""

from compressai_runner.curves.result import Result
from compressai_runner.support.errors import InputError


def described_settings(curve: Result) -> tuple[str, str, str]:
    """Return a curve's intra period, frame count and colour conversion, as text."""
    video = curve.video
    return (
        str(video.get("intra_period") or "first frame only"),
        f"up to {video['frames']}" if video.get("frames") else "all",
        f"{video.get('matrix')}, {video.get('colour_range')} range",
    )


def check_settings(a: Result, b: Result) -> list[str]:
    """Raise InputError if the curves' colour conversions differ, and return notes on the rest.

    The conversion changes a clip's RGB original, so such curves cannot be compared.
    """
    if not (a.video and b.video):
        silent = [curve.name for curve in (a, b) if not curve.video and (a.video or b.video)]
        return [f"{name} does not state its colour matrix or intra period." for name in silent]
    *others, colours = zip(described_settings(a), described_settings(b), strict=True)
    if colours[0] != colours[1]:
        raise InputError(
            f"{a.name} was measured with the colour matrix {colours[0]}, and {b.name} with "
            f"{colours[1]}. Evaluate both with the same --matrix and --colour-range."
        )
    return [
        f"The {title} differs: {first} for {a.name}, and {second} for {b.name}."
        for title, (first, second) in zip(("intra period", "frame count"), others, strict=True)
        if first != second
    ]
