"""Averages the rows of a rate point, and compares their real sizes with the model's estimate."""

import statistics
from collections.abc import Sequence

from compressai_runner.curves.result import Row
from compressai_runner.media.quality import decibels
from compressai_runner.scoring.metrics import METRICS

_ALWAYS = ("bpp", "psnr-rgb", "ms-ssim-rgb", "encoding_time", "decoding_time")
_WHERE_MEASURED = (
    *("bpp-payload", "bpp-estimate"),
    *("bitrate", "psnr-y", "psnr-u", "psnr-v", "psnr-yuv", "psnr-yuv-611", "ms-ssim-y"),
)
# The coder's own overhead, a few bytes for each string, is no sign of a fault.
_GAP_SHARE, _GAP_BYTES = 0.1, 64


def means(rows: Sequence[Row]) -> dict[str, float | None]:
    """Average each column over the rows that have it. Each image or clip counts once."""
    found: dict[str, float | None] = {}
    always = [*_ALWAYS, *(name for name in METRICS if name in rows[0])]
    for key in (*always, *_WHERE_MEASURED):
        values = [row[key] for row in rows if row.get(key) is not None]
        if key == "bitrate" and len(values) < len(rows):  # a clip's frame rate is not known
            continue
        if values or key in always:
            found[key] = statistics.fmean(values) if values else None
    return found | {"ms-ssim-db-rgb": ms_ssim_db(found["ms-ssim-rgb"])}


def ms_ssim_db(value: float | None) -> float | None:
    """Convert MS-SSIM to dB, as -10 log10(1 - value). None stays None."""
    return None if value is None else decibels(1 - value)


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
