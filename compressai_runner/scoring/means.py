"""Averages the rows of a rate point, and compares their real sizes with the model's estimate."""

import statistics
from collections.abc import Sequence

from compressai_runner.curves.result.exact import psnr_means
from compressai_runner.curves.result.measures import is_of_a_band
from compressai_runner.curves.result.result import Row
from compressai_runner.media.quality import decibels
from compressai_runner.scoring.metrics import METRICS

_WHERE_MEASURED = (
    *("bits-per-sample", "bpp-payload", "bpp-estimate", "max-error", "spectral-angle"),
    *("bitrate", "psnr-y", "psnr-u", "psnr-v", "psnr-yuv", "psnr-yuv-611", "ms-ssim-y"),
)
# The coder's own overhead, a few bytes for each string, is no sign of a fault.
_GAP_SHARE, _GAP_BYTES = 0.1, 64


def means(rows: Sequence[Row]) -> dict[str, float | None]:
    """Average each column over the rows that have it, and PSNR over those that count for it."""
    found: dict[str, float | None] = {}
    rgb = _ending(rows[0])
    always = ["bpp", f"psnr{rgb}", f"ms-ssim{rgb}", "encoding_time", "decoding_time"]
    always += [name for name in METRICS.chosen(METRICS) if name in rows[0]]
    for key in (*always, *_WHERE_MEASURED, *filter(is_of_a_band, rows[0])):
        values = [row[key] for row in rows if row.get(key) is not None]
        if key == "bitrate" and len(values) < len(rows):  # a clip's frame rate is not known
            continue
        if values or key in always:
            combine = max if key == "max-error" else statistics.fmean
            found[key] = combine(values) if values else None
    return with_decibels(found | psnr_means(rows))


def with_decibels(scores: Row) -> Row:
    """Return scores with their MS-SSIM, if any, also in dB, as -10 log10(1 - value)."""
    if (key := f"ms-ssim{_ending(scores)}") not in scores:
        return scores
    value = None if scores[key] is None else decibels(1 - scores[key])
    return scores | {f"ms-ssim-db{_ending(scores)}": value}


def too_small_for_ms_ssim(rows: Sequence[Row]) -> int:
    """Count the rows for which MS-SSIM was asked for, and has no value."""
    return sum(row.get(f"ms-ssim{_ending(row)}", 0) is None for row in rows)


def _ending(scores: Row) -> str:
    """Return what follows `psnr` and `ms-ssim` in their names, which is nothing for imagery."""
    return "-rgb" if "psnr-rgb" in scores else ""


def gap_to_estimate(rows: Sequence[Row]) -> tuple[float, str] | None:
    """Return the relative gap and a warning if the real bytes are far from the model's estimate."""
    if "bpp-estimate" not in rows[0]:
        return None
    real = sum(row["payload_bytes"] for row in rows)
    estimate = sum(row["bpp-estimate"] * row["width"] * row["height"] / 8 for row in rows)
    share = (abs(real - estimate) - _GAP_BYTES * len(rows)) / max(estimate, 1)
    if share <= _GAP_SHARE:
        return None
    cause = "Early in training that is usual; later, forward() and compress() disagree"
    if share > 1:
        cause = "Check that each coded latent has a likelihood, from the scales that code it"
    rate = sum(row["bpp"] for row in rows) / len(rows)
    sizes = f"the streams take {real:,} bytes, but the model predicts {estimate:,.0f}"
    return share, f"at {rate:.4f} bpp, {sizes}. {cause}"
