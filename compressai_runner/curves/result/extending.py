"""Says what a result file would lose if another result took its place."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.curves.result.measures import axis_of, is_quality
from compressai_runner.curves.result.protocol import UNSTATED
from compressai_runner.curves.result.result import RatePoint, Row
from compressai_runner.curves.result.result_file import read_result
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError

# They say where and how a point was measured, or where its weights lay. None makes it another
# codec, and `video` is in the protocol too.
_CIRCUMSTANCES = {
    *("device", "machine", "threads", "library", "coder", "arithmetic", "container_version"),
    *("key", "kept", "complexity", "complexity_size", "left_out", "trained_on", "video"),
    *("source", "label", "model", "options", "config", "step"),
}


def loss(
    file: Path,
    points: Sequence[RatePoint],
    protocol: Mapping[str, Any],
    unasked: Collection[str] = (),
) -> str | None:
    """Say which of a result file's images, metrics or points the new points lack, if any.

    Before the work, a new point has only its settings and its rows' digests, and `unasked` names
    the metrics that it will lack.
    """
    try:
        earlier = read_result(file)
    except InputError:
        return "is not a result of this release"
    images = {row.get("digest") for row in points[0].rows}
    if gone := [row["name"] for row in earlier.points[0].rows if row.get("digest") not in images]:
        return f"holds scores on other {earlier.images.noun}s ({listed(gone, 3)})"
    had = {axis_of(k) for p in earlier.points for k, v in p.scores.items() if v is not None}
    now = {axis_of(key) for point in points for key in point.scores}
    lacking = had - now if now else had & {*map(axis_of, unasked)}
    if gone := sorted(filter(is_quality, lacking)):
        return f"holds other metrics ({listed(gone, 3)})"
    for old in earlier.points:
        facts = _facts(old, earlier.protocol)
        alike = (new for new in points if _agree(facts, _facts(new, protocol)))
        if not any(_has_scores_of(new, old) for new in alike):
            source = old.settings.get("source", earlier.name)
            return f"holds a point of other weights or settings ({source})"
    return None


def _facts(point: RatePoint, protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Return what makes a point's codec, as a result file would spell it."""
    facts = {"search": None, **point.settings}
    if video := protocol.get("video"):  # `auto` is only settled by the work
        facts |= UNSTATED | {key: value for key, value in video.items() if value != "auto"}
    facts |= protocol.get("samples", {})
    facts = {key: value for key, value in facts.items() if key not in _CIRCUMSTANCES}
    if "model_digest" not in facts:
        facts["source"] = point.source
    return json.loads(json.dumps(facts, default=str))


def _agree(old: dict[str, Any], new: dict[str, Any]) -> bool:
    # Releases differ in which keys they record.
    return all(old[key] == new[key] for key in old.keys() & new.keys())


def _has_scores_of(new: RatePoint, old: RatePoint) -> bool:
    """Return whether the figures agree too, since a codec's settings may not tell all."""
    return all(_is_close(row, new.by_image.get(image, {})) for image, row in old.by_image.items())


def _is_close(old: Row, new: Row) -> bool:
    """Allow for another machine's arithmetic, and for a few bytes in a tiny file."""
    margins = {"bpp": (0.01, 64 / (old["width"] * old["height"])), "psnr-rgb": (0, 0.1)}
    return all(
        math.isclose(old[key], new[key], rel_tol=relative, abs_tol=absolute)
        for key, (relative, absolute) in margins.items()
        if key in old and key in new
    )
