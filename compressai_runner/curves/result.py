"""A rate-distortion curve, from whatever file it came. No torch, so that comparing is quick."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from compressai_runner.curves.sets import Images

# What a curve's rate counts.
RATES = {
    "file": "whole files",
    "payload": "the entropy coder's bytes, without a header",
    "estimate": "an estimate from the model's likelihoods",
    "unstated": "not stated",
}
_NOT_QUALITY = re.compile(r"bpp.*|bitrate|.*(time|bytes)|qp?|quality|la?mbda|step|epoch")
_RAW_SSIM = re.compile(r"ms-ssim-(?!db)(.+)")


@dataclass(frozen=True)
class RatePoint:
    """`rows` holds each image's measures, under a key that is the same in every result."""

    means: dict[str, float]
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    complexity: dict[str, float] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    device: str | None = None
    source: str | None = None
    level: int | None = None


@dataclass(frozen=True)
class Curve:
    """`origin` is its file, its runs or, for a published anchor, the citation."""

    name: str
    origin: str
    points: tuple[RatePoint, ...]
    images: Images
    rate: str = "unstated"
    published: bool = False
    runs: tuple[Path, ...] = ()
    #: How its clips were coded and scored, where that is known.
    video: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name} (estimate)" if self.rate == "estimate" else self.name

    @property
    def rate_key(self) -> str:
        return "bpp" if self.has("bpp") else "bitrate"

    @property
    def by_rate(self) -> list[RatePoint]:
        key = self.rate_key
        return sorted(self.points, key=lambda point: point.means[key])

    @property
    def metrics(self) -> list[str]:
        """Its measures of quality, with MS-SSIM in dB only."""
        names = dict.fromkeys(name for point in self.points for name in point.means)
        return [name for name in names if name == axis_of(name) and is_quality(name)]

    def has(self, key: str) -> bool:
        return all(key in point.means for point in self.points)

    def pairs(self, metric: str, rate_key: str | None = None) -> list[tuple[float, float]]:
        """(rate, quality) by rising rate, for the points that have the metric."""
        key = rate_key or self.rate_key
        return sorted({(p.means[key], p.means[metric]) for p in self.points if metric in p.means})


def shared_rate_key(curves: Sequence[Curve]) -> str | None:
    """Our video results have both, and most published ones only `bitrate`."""
    return next((key for key in ("bpp", "bitrate") if all(c.has(key) for c in curves)), None)


def is_quality(name: str) -> bool:
    return not _NOT_QUALITY.fullmatch(name)


@functools.lru_cache(maxsize=1024)
def standard_name(key: str) -> str:
    """Our spelling of a measure: `PSNR` is `psnr-rgb`, and `msssim_db` is `ms-ssim-db-rgb`."""
    name = re.sub(r"[\W_]+", "-", key.lower()).strip("-").replace("msssim", "ms-ssim")
    name = re.sub(r"^(psnr.*)-db$", r"\1", name)
    name = re.sub(r"^ms-ssim-(.+)-db$", r"ms-ssim-db-\1", name)
    if name in ("psnr", "ms-ssim", "ms-ssim-db"):
        return f"{name}-rgb"
    return name.replace("-", "_") if name.endswith("-time") else name


@functools.lru_cache(maxsize=1024)
def axis_of(metric: str) -> str:
    """The measure on which curves are drawn and compared: for MS-SSIM, that in dB."""
    return _RAW_SSIM.sub(r"ms-ssim-db-\1", standard_name(metric), count=1)


def in_decibels(metric: str) -> bool:
    return metric.startswith("psnr") or "-db" in metric


def metric_title(metric: str) -> str:
    """`psnr-rgb` is PSNR, `ms-ssim-db-rgb` is MS-SSIM, and `psnr-y` is PSNR-Y."""
    return metric.removesuffix("-rgb").replace("-db", "").upper()


def axis_title(key: str) -> str:
    rates = {"bpp": "Rate (bits per pixel)", "bitrate": "Rate (kbit/s)"}
    return rates.get(key) or metric_title(key) + (" (dB)" if in_decibels(key) else "")
