"""Compares two curves that the user names."""

from collections.abc import Sequence
from pathlib import Path

from compressai_runner.curves.compare.bdrate import BdRate, RateGap, compare
from compressai_runner.curves.compare.interpolation import Rules
from compressai_runner.curves.named import bare_anchor, read_curves
from compressai_runner.curves.read.headings import Columns
from compressai_runner.curves.result.image_sets import OtherImages
from compressai_runner.curves.result.measures import NoBdRate, axis_of
from compressai_runner.curves.result.result import Result
from compressai_runner.reports.anchoring import Named, is_codec
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError


def bd_rate(
    anchor: str | Path,
    test: str | Path,
    *,
    metric: str = "psnr-rgb",
    method: str = "pchip",
    columns: str | Sequence[str] | None = None,
    rising_part: bool = False,
    across_protocols: bool = False,
) -> BdRate:
    """Compute the BD-rate of a test curve against an anchor: its mean extra rate at equal quality.

    Args:
        anchor: The curve to compare against: a result file, a table, a run's folder, a folder of
            runs, a published curve such as `vtm`, or a standard codec such as `hevc`, which is
            measured on the other curve's images. It may end in `@SET`, `@LOADER` or `@CURVE`.
        test: The curve to judge, in any of the same forms.
        metric: The measure of quality, which both curves must have. MS-SSIM is compared in dB.
        method: How to interpolate the curves: `pchip`, `akima`, or `cubic`, the original
            least-squares fit. `cubic` needs four points on each curve, and the others two.
        columns: What a file's columns hold, where it does not say: all of them in order, as in
            `"qp,bpp,psnr"`, or some, as in `"bitrate=bpp"`. `FILE:` in front means that file only.
        rising_part: Whether to leave out the points that are no better than one with fewer bits.
        across_protocols: Whether to compare video curves that differ in their intra period, frames,
            chroma filter or reset period. The notes then say how they differ.

    Returns:
        The BD-rate, with its interval, the gain in quality, the figures for each image, and notes.

    Raises:
        InputError: If a curve cannot be read, the method is unknown, or the names give more than
            one comparison. Also if the curves are of different images, units, colour conversions
            or protocols, lack the metric, have too few points, are not monotonic or do not overlap.
            For a single point, the message gives its gap in rate.
        RunError: If a standard codec fails while it is measured.
    """
    rules = Rules.checked(method, rising_part, across_protocols)
    found = compare_named(anchor, test, metric, rules, Columns(columns))
    if isinstance(found, RateGap):
        name = found.names[found.points.index(1)]
        raise NoBdRate(f"{name} has too few points: 1. There is no BD-rate, but {found}.")
    return found


def compare_named(
    anchor: str | Path, test: str | Path, metric: str, rules: Rules, columns: Columns
) -> BdRate | RateGap:
    """Read or measure two curves, and compare them."""
    if is_codec(test) and not is_codec(anchor):
        pairs = [(a, b) for b, a in _paired(test, anchor, metric, columns)]
    else:
        pairs = _paired(anchor, test, metric, columns)
    columns.check_used()
    if len(pairs) > 1:  # a table of both: `bdrate all.csv@VTM all.csv`, or `bdrate vtm all.csv`
        pairs = [(a, b) for a, b in pairs if not a.has_points_of(b)] or pairs
    if len(pairs) > 1:
        some = listed([f"{b.name} against {a.name} on {b.images}" for a, b in pairs], 4)
        raise InputError(
            f"that gives {len(pairs)} comparisons ({some}). Choose with FILE@CURVE, NAME@SET, "
            "RUNS@LOADER or RUNS@FOLDER, or use `report` for all of them."
        )
    return compare(*pairs[0], metric, rules)


def _paired(
    name: str | Path, other: str | Path, metric: str, columns: Columns
) -> list[tuple[Result, Result]]:
    """Pair each curve of `other` with each one that `name` means on its images."""
    if is_codec(other) and not bare_anchor(other):
        raise InputError(f"there are no images to measure {other} on. Name a result or a run too.")
    curves, named = read_curves([other], columns), Named(name, columns)
    pairs, refusals = [], []
    for curve in curves:
        try:
            pairs += [(found, curve) for found in named.on(curve, [axis_of(metric)])]
        except OtherImages as refusal:
            refusals.append(refusal)
    if not pairs:
        raise refusals[0]
    return pairs
