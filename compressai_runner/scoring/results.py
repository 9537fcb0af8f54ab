"""Builds a result: CompressAI's results JSON, with the rows and the protocol behind its numbers."""

import hashlib
import importlib.metadata
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compressai_runner.curves.result_file import FORMAT_VERSION, MAX_DB, Result
from compressai_runner.scoring.evaluator import Row, ms_ssim_db
from compressai_runner.scoring.metrics import METRICS, MS_SSIM_MIN_SIDE
from compressai_runner.support.console import plural

_ALWAYS = ("bpp", "psnr-rgb", "ms-ssim-rgb", "encoding_time", "decoding_time")
_WHERE_MEASURED = (
    *("bpp-payload", "bpp-estimate"),
    *("bitrate", "psnr-y", "psnr-u", "psnr-v", "psnr-yuv", "ms-ssim-y"),
)
_PROTOCOL = {
    "bpp": "8 * bytes / (width * height) of the unpadded image; bytes = header + payload",
    "quality": "of the decoded image, cropped back, clamped and rounded to 8-bit RGB",
    "psnr": f"from the squared error over all three channels; at most {MAX_DB:g} dB",
    "ms-ssim": f"pytorch-msssim on RGB; null for an image with a side under {MS_SSIM_MIN_SIDE}",
    "means": "each image counts once; MS-SSIM in dB is -10 log10(1 - mean)",
    "times": "seconds from pixels on the host to bytes and back, after one untimed round trip",
}
_VIDEO_PROTOCOL = {
    "bpp": "8 * bytes / (width * height * frames) of the unpadded clip; bitrate is in kbit/s",
    "quality": "of each decoded frame, clamped and rounded to the clip's bit depth",
    "chroma": "enlarged bicubically for RGB, and averaged on the way back",
    "psnr-yuv": "(4 psnr-y + psnr-u + psnr-v) / 6",
    "means": "a clip's is the mean over its frames, in dB for PSNR; each clip counts once",
    "times": "seconds for each frame, from planes on the host to bytes and back",
}
# The coder's own overhead, a few bytes for each string, is no sign of a fault.
_GAP_SHARE, _GAP_BYTES = 0.1, 64
_PACKAGES = ("compressai-runner", "compressai", "torch", "pillow", "pytorch-msssim")


@dataclass(frozen=True)
class Point:
    """One codec setting and its rows, one for each image."""

    settings: dict[str, Any]
    rows: list[Row]


def fingerprint(digests: Iterable[str]) -> str:
    """Identifies a set of images by their pixels, whatever their names, order or format."""
    return hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()


def means(rows: Sequence[Row]) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    always = [*_ALWAYS, *(name for name in METRICS if name in rows[0])]
    for key in (*always, *_WHERE_MEASURED):
        values = [row[key] for row in rows if row.get(key) is not None]
        if key == "bitrate" and len(values) < len(rows):  # a clip's frame rate is not known
            continue
        if values or key in always:
            found[key] = statistics.fmean(values) if values else None
    return found | {"ms-ssim-db-rgb": ms_ssim_db(found["ms-ssim-rgb"])}


def build_result(name: str, points: Sequence[Point], path: Path | None = None) -> Result:
    """`path` is the folder that the images' names start from."""
    points = sorted(points, key=lambda point: statistics.fmean(row["bpp"] for row in point.rows))
    rows = points[0].rows
    real = all(row["bytes"] is not None for row in rows)
    point_means = [means(point.rows) for point in points]
    keys = dict.fromkeys(key for each in point_means for key in each)
    protocol: dict[str, Any] = {"rate": "bytes" if real else "estimate", **_PROTOCOL}
    if video := points[0].settings.get("video"):
        protocol |= _VIDEO_PROTOCOL | {"video": video}
    return {
        "name": name,
        "description": "Real bitstreams" if real else "Entropy estimate; no bytes were written",
        "format_version": FORMAT_VERSION,
        "results": {key: [each.get(key) for each in point_means] for key in keys},
        "points": [point.settings for point in points],
        "data": {
            "fingerprint": fingerprint(row["digest"] for row in rows),
            "count": len(rows),
            "ms-ssim-count": sum(row.get("ms-ssim-rgb") is not None for row in rows),
            **({"path": str(path)} if path else {}),
        },
        "protocol": protocol | {"versions": versions()},
        "images": [{"point": n, **row} for n, point in enumerate(points) for row in point.rows],
    }


def problems(points: Sequence[Point]) -> list[str]:
    """What a reader of the means must be told. Of the gaps to the estimate, only the widest."""
    found = [text for point in points for text in _absences(point.rows)]
    gaps = [gap for point in points if (gap := _gap(point.rows))]
    return [*dict.fromkeys(found), *(text for _, text in sorted(gaps)[-1:])]


def _absences(rows: Sequence[Row]) -> list[str]:
    found = []
    if absent := sum(row.get("ms-ssim-rgb", 0) is None for row in rows):
        noun = "clips" if "frames" in rows[0] else "images"
        found.append(f"{absent} of {len(rows)} {noun} are too small for MS-SSIM")
    if unrated := [row["name"] for row in rows if "frames" in row and not row["frame_rate"]]:
        found.append(f"there is no bitrate, since {unrated[0]} gives no frame rate, such as _30fps")
    if rows[0]["bytes"] is None:
        found.append("the model has no compress(), so its rate is only an estimate")
    return found


def _gap(rows: Sequence[Row]) -> tuple[float, str] | None:
    if rows[0]["bytes"] is None or "bpp-estimate" not in rows[0]:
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


def counted(result: Result) -> str:
    """Such as `24 images` or `1 clip`."""
    return plural(result["data"]["count"], "clip" if "video" in result["protocol"] else "image")


def versions() -> dict[str, str | None]:
    def version(name: str) -> str | None:
        return next((found.version for found in importlib.metadata.distributions(name=name)), None)

    return {name: version(name) for name in _PACKAGES}
