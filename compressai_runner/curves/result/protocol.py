"""The protocol by which a curve's clips were coded, and how those of several curves differ."""

from collections.abc import Sequence
from typing import Any

from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.result.result import Result
from compressai_runner.support.console import listed

#: The settings of video that a result leaves out at these defaults.
UNSTATED: dict[str, Any] = {"reset_period": 0, "chroma": "bicubic"}
#: The setting behind each part of a protocol.
KEYS = {
    "intra period": "intra_period",
    "frame count": "frames",
    "chroma filter": "chroma",
    "reset period": "reset_period",
}


def effective_period(period: int, frames: int) -> int:
    """Return an intra period, or 0 if only the first of so many frames is intra."""
    return period if 0 < period < frames else 0


def protocol_of(curve: Result) -> dict[str, str]:
    """Return each of `KEYS` as text, in which settings that code the clips alike are equal."""
    if not curve.video:
        return {}
    video, rows = UNSTATED | curve.video, curve.points[0].rows
    period, frames = video.get("intra_period"), video.get("frames")
    if longest := max(_frame_counts(curve), default=0):
        period = effective_period(period or 0, longest)
        frames = frames if frames == longest else None
    is_cut = any("frames" in (row.get("listed") or ()) for row in rows)
    found = {
        "intra period": str(period or "first frame only"),
        "frame count": f"up to {frames}" if frames else "as listed" if is_cut else "all",
        "chroma filter": str(video["chroma"]),
    }
    if "model_digest" in curve.points[0].settings:  # a standard codec has no state to reset
        found["reset period"] = str(video["reset_period"] or "never")
    return found


def differences(curves: Sequence[Result]) -> dict[str, str]:
    """Return a clause for each of `KEYS` in which the curves that state it differ."""
    stated, found = [(curve.name, protocol_of(curve)) for curve in curves], {}
    counts = {_frame_counts(curve) for curve in curves if curve.video}
    for part in KEYS:
        names = grouped([(name, own[part]) for name, own in stated if part in own], lambda p: p[1])
        # `--frames 96` takes all of a clip of 96.
        if len(names) > 1 and not (part == "frame count" and len(counts) == 1 and any(counts)):
            each = (f"{text} for {listed([n for n, _ in own], 3)}" for text, own in names.items())
            found[part] = f"the {part} is {', and '.join(each)}"
    return found


def _frame_counts(curve: Result) -> tuple[int, ...]:
    return tuple(sorted(row["frame_count"] for row in curve.points[0].rows if "frame_count" in row))
