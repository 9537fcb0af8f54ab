"""The built-in perceptual metrics. They are slow and need an extra, so they must be asked for."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compressai_runner.curves.result.result import Row
from compressai_runner.media.medium import ClipMetric, Medium
from compressai_runner.media.samples import RGB8
from compressai_runner.perceptual import distances, scores, vmaf
from compressai_runner.perceptual.description import describe
from compressai_runner.perceptual.sets import SET_NAMES
from compressai_runner.support.errors import InputError

NAMES = (*distances.NAMES, "vmaf", *SET_NAMES)


def descriptions(names: Sequence[str], medium: Medium) -> dict[str, dict[str, str]]:
    """Describe each metric's network and weights. Raise InputError if one cannot be measured."""
    for name in names:
        if medium.samples != RGB8:
            raise InputError(
                f"{name} is a measure of 8-bit RGB, not of {medium.samples}. Leave it out."
            )
        if name == "vmaf" and not medium.is_streamed:
            raise InputError("vmaf is a measure of video. For images, there are lpips and dists.")
        if name in SET_NAMES and medium.is_streamed:
            raise InputError(f"{name} is a measure of images. For video, there is vmaf.")
    return {name: describe(name) for name in names}


def function_of(name: str, device: torch.device) -> Any:
    """Return what a medium is given to measure `lpips`, `dists` or `vmaf`."""
    if name == "vmaf":
        return ClipMetric(vmaf.Vmaf)
    return functools.partial(scores.score, name, device=device)


def memory_for(names: Sequence[str], area: int) -> int:
    """Return the bytes that these metrics' networks take for an image of this many pixels."""
    has_network = any(name in distances.NAMES for name in names)
    return has_network * min(area * scores.BYTES_PER_PIXEL, scores.MAX_BYTES)


def problems(names: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Return a warning for each metric that has no value for some of these rows."""
    found = []
    for name in (name for name in names if name not in SET_NAMES):
        if absent := [row for row in rows if row[name] is None]:
            why = f"there is no {name.upper()} for a side under {distances.MIN_SIDE} pixels"
            cause = (
                vmaf.size_problem(absent[0]["width"], absent[0]["height"])
                if name == "vmaf"
                else why
            )
            found.append(f"{len(absent)} of {len(rows)}, such as {absent[0]['name']}: {cause}")
    return found
