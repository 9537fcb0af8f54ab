"""The names, units and directions of the measures that a result holds."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from compressai_runner.support.errors import InputError

#: What identical images score, since JSON has no infinity.
MAX_DB = 100.0
RATE_TITLES = {"bpp": "Rate (bits per pixel)", "bitrate": "Rate (kbit/s)"}
RATE_UNITS = {"bpp": "bpp", "bitrate": "kbit/s"}

_NOT_QUALITY = re.compile(
    r"bpp.*|bitrate|bits-per-sample|band-.*|.*(time|bytes|-std)|qp?|quality|la?mbda|step|epoch"
)
_TITLES = {"psnr-yuv": "PSNR-YUV 4:1:1", "psnr-yuv-611": "PSNR-YUV 6:1:1"}
_TITLES |= {"max-error": "Largest error", "spectral-angle": "Spectral angle"}
_LOWER_IS_BETTER = ("lpips", "dists", "fid", "kid", "max-error", "spectral-angle")
_RAW_SSIM = re.compile(r"ms-ssim-(?!db)(.+)")


class NoBdRate(InputError):
    """Two curves have no BD-rate, as when they have too few points or do not overlap."""


@dataclass(frozen=True)
class Measure:
    """Holds a quality measure's name, unit and direction. `better` is None if it is not known."""

    name: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None

    @classmethod
    def named(cls, name: str) -> "Measure":
        """Return what the name alone tells, such as that PSNR is in dB and more of it is good."""
        if name.startswith("psnr") or "-db" in name:
            return cls(name, "dB", "higher")
        if (known := name.replace("_", "-")) in _LOWER_IS_BETTER:
            return cls(name, "degrees" if known == "spectral-angle" else "", "lower")
        return cls(name, better="higher" if name.startswith(("ms-ssim", "vmaf")) else None)

    @property
    def title(self) -> str:
        """The name for display: PSNR for `psnr-rgb`, MS-SSIM for `ms-ssim-db-rgb`, or PSNR-Y."""
        return _TITLES.get(self.name) or self.name.removesuffix("-rgb").replace("-db", "").upper()

    @property
    def sign(self) -> int:
        """1 if higher is better, -1 if lower is, and 0 if that is not known."""
        return {"higher": 1, "lower": -1, None: 0}[self.better]

    @property
    def decimals(self) -> int:
        """How many decimals tell two of its values apart."""
        return 4 if self.name in ("lpips", "dists", "kid") else 2

    @property
    def axis_title(self) -> str:
        """The `heading`. That of a built-in measure also says if lower is better."""
        if self.name not in _LOWER_IS_BETTER or self.better != "lower":
            return self.heading()
        return f"{self.title} ({', '.join(filter(None, [self.unit, 'lower is better']))})"

    def heading(self, text: str = "{}") -> str:
        """Return the title, put into `text`, with the unit behind it: `PSNR (dB)`."""
        title = text.format(self.title)
        return f"{title} ({self.unit})" if self.unit else title


def is_quality(name: str) -> bool:
    """Return whether a column measures quality, and is not a rate, a time or a setting."""
    return not _NOT_QUALITY.fullmatch(name)


def is_of_a_band(name: str) -> bool:
    """Return whether a measure is of a single band, of which there may be too many to show."""
    return name.startswith("psnr-band-")


@functools.lru_cache(maxsize=1024)
def standard_name(key: str) -> str:
    """Return our spelling of a measure: `psnr-rgb` for `PSNR`, `ms-ssim-db-rgb` for `msssim_db`."""
    name = re.sub(r"[\W_]+", "-", key.lower()).strip("-").replace("msssim", "ms-ssim")
    name = re.sub(r"^(psnr.*)-db$", r"\1", name)
    name = re.sub(r"^ms-ssim-(.+)-db$", r"ms-ssim-db-\1", name)
    if name in ("psnr", "ms-ssim", "ms-ssim-db"):
        return f"{name}-rgb"
    return name.replace("-", "_") if name.endswith("-time") else name


@functools.lru_cache(maxsize=1024)
def axis_of(metric: str) -> str:
    """Return the name under which a metric is plotted and compared, which for MS-SSIM is in dB."""
    return _RAW_SSIM.sub(r"ms-ssim-db-\1", standard_name(metric), count=1)


def numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    """Return those of the values that are finite numbers."""
    return {k: float(v) for k, v in values.items() if type(v) in (int, float) and abs(v) < 1e100}


def comparable(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the finite numbers under our spelling of their names, with those that follow.

    Those are MS-SSIM in dB and, from the PSNR of each plane, both weighted means of them.
    """
    found = {standard_name(key): value for key, value in numbers_in(values).items()}
    for name, value in list(found.items()):
        if (axis := axis_of(name)) == name:
            continue
        if value > 1.001:  # no raw MS-SSIM is above 1, so this one is in dB already
            found.setdefault(axis, found.pop(name))
        else:
            found.setdefault(axis, -10 * math.log10(1 - value) if value < 1 else MAX_DB)
    if {"psnr-y", "psnr-u", "psnr-v"} <= found.keys():
        luma, chroma = found["psnr-y"], found["psnr-u"] + found["psnr-v"]
        usual, jvet = (4 * luma + chroma) / 6, (6 * luma + chroma) / 8
        found.setdefault("psnr-yuv-611", jvet)
        # Papers call either of them the YUV PSNR.
        if abs(found.setdefault("psnr-yuv", usual) - jvet) < abs(found["psnr-yuv"] - usual):
            found["psnr-yuv"] = usual
    return found
