"""Brings the rates of curves into one unit, and refuses those whose units cannot be the same."""

import math
from collections.abc import Sequence
from dataclasses import replace

from compressai_runner.curves.read.headings import flag
from compressai_runner.curves.result.measures import NoBdRate
from compressai_runner.curves.result.result import Result, shared_rate_key
from compressai_runner.curves.result.sets import SETS

# No two codecs are this far apart at equal quality, but bpp and kbit/s, or Mbit/s, are further.
_IMPOSSIBLE_RATIO = 20
# JPEG needs about three times VVC's bits, while bytes are eight bits.
_ODD_RATIO = 6
_MAX_BPP = 48


def in_one_unit(curves: Sequence[Result]) -> list[Result]:
    """Give `bpp` to curves in kbit/s where that is needed, and their set has a size and frame rate.

    It is needed if another curve has no bitrate, or has one at another frame rate.
    """
    known = next((SETS[c.images.standard] for c in curves if c.images.standard), None)
    if not (known and known.size and known.frame_rate):
        return list(curves)
    factor = math.prod(known.size) * known.frame_rate / 1000  # kbit/s at 1 bpp
    means = (point.means for curve in curves for point in curve.points if "bpp" in point.means)
    if all(math.isclose(m.get("bitrate", 0), factor * m["bpp"], rel_tol=0.01) for m in means):
        return list(curves)
    return [curve if curve.has("bpp") else _with_bpp(curve, factor) for curve in curves]


def _with_bpp(curve: Result, factor: float) -> Result:
    scores = ({**point.scores, "bpp": point.means["bitrate"] / factor} for point in curve.points)
    points = tuple(replace(p, scores=s) for p, s in zip(curve.points, scores, strict=True))
    return replace(curve, points=points, seeds=tuple(_with_bpp(s, factor) for s in curve.seeds))


def rate_to_compare(anchor: Result, test: Result) -> str:
    """Return the key of the rate that both curves have, or raise NoBdRate with what would help."""
    if key := shared_rate_key([anchor, test]):
        return key
    in_bpp, other = (anchor, test) if anchor.has("bpp") else (test, anchor)
    fault = f"{in_bpp.name} has its rate in bpp, and {other.name} has a bitrate ({_span(other)})."
    if other.is_foreign and other.by_rate[-1].means["bitrate"] < _MAX_BPP:
        cure = flag(f"{other.origin}:bitrate", "bpp")
        raise NoBdRate(f"{fault} That looks like bpp. If it is, add {cure}.")
    raise NoBdRate(
        f"{fault} Converting needs the clips' size and frame rate. Name a standard set, as in "
        "FILE@uvg, or give both in one unit."
    )


def check_units(curves: Sequence[Result], percent: float) -> list[str]:
    """Refuse a change in rate that only different units explain, and note an odd one.

    Rates that we measured, or that are published, are in known units whatever their ratio.
    """
    ratio = max(1 + percent / 100, 1e-15)
    ratio, foreign = max(ratio, 1 / ratio), [curve for curve in curves if curve.is_foreign]
    if ratio < _ODD_RATIO or not foreign:
        return []
    spans = " and ".join(f"{curve.name} ({_span(curve)})" for curve in curves)
    said = f"At equal quality, the rates of {spans} are {ratio:,.0f} times apart"
    if ratio < _IMPOSSIBLE_RATIO:
        return [f"{said}. Check that neither counts bytes."]
    lowest = min(foreign, key=lambda curve: curve.by_rate[0].means[_stated(curve)])
    raise NoBdRate(
        f"{said}, so their units differ. Say what a column holds, as in "
        f"{flag(f'{lowest.origin}:{_stated(lowest)}', 'UNIT')}, where UNIT is bpp, kbps or mbps."
    )


def _stated(curve: Result) -> str:
    """Return the rate that the curve's file gives, from which its `bpp` may have been derived."""
    return "bitrate" if curve.has("bitrate") and not curve.points[0].rows else "bpp"


def _span(curve: Result) -> str:
    key = _stated(curve)
    return f"{curve.by_rate[0].means[key]:.4g} to {curve.by_rate[-1].means[key]:.6g}"
