"""Quality measures between two images of (3, height, width), in whole numbers up to `peak`."""

import math
from collections.abc import Callable, Iterable

import pytorch_msssim
import torch
from torch import Tensor

from compressai_runner.curves.result_file import MAX_DB
from compressai_runner.support.errors import InputError, RunError, describe, suggest

# Five scales of an 11-pixel window need more than 160 pixels.
MS_SSIM_MIN_SIDE = 161


def decibels(error: float) -> float:
    return -10 * math.log10(max(error, 10 ** (-MAX_DB / 10)))


def psnr(original: Tensor, decoded: Tensor, peak: int = 255) -> float:
    difference = original.int() - decoded.int()
    squares = difference.square().sum(dtype=torch.int64).item()
    return decibels(squares / original.numel() / peak**2)


def ms_ssim(original: Tensor, decoded: Tensor, peak: int = 255) -> float | None:
    if min(original.shape[1:]) < MS_SSIM_MIN_SIDE:
        return None
    return pytorch_msssim.ms_ssim(original[None].float(), decoded[None].float(), peak).item()


Metric = Callable[[Tensor, Tensor], float | None]

BUILT_IN: dict[str, Metric] = {"psnr-rgb": psnr, "ms-ssim-rgb": ms_ssim}
_OTHER_COLUMNS = (
    *("point", "name", "width", "height", "digest", "conversions", "ms-ssim-db-rgb"),
    *("bytes", "header_bytes", "payload_bytes", "bpp", "bpp-payload", "bpp-estimate"),
    *("encoding_time", "decoding_time"),
)


class Metrics(dict[str, Metric]):
    """The measures of quality, by their names in result files. `@METRICS.register(name)` adds one.

    A measure that does not apply to an image returns None.
    """

    def register(self, name: str) -> Callable[[Metric], Metric]:
        """A decorator for a function of the original and the decoded pixels."""
        if name in BUILT_IN or name in _OTHER_COLUMNS:
            raise ValueError(f"'{name}' has a meaning in result files already. Choose another.")

        def decorator(metric: Metric) -> Metric:
            self[name] = metric
            return metric

        return decorator

    def chosen(self, names: Iterable[str] | None) -> list[str]:
        """All by default. PSNR is always among them."""
        names = [name if name in self else name.lower() for name in names or self]
        for name in names:
            if name not in self:
                raise InputError(f"there is no metric '{name}'. {suggest(name, self)}")
        return [name for name in self if name in names or name == "psnr-rgb"]


METRICS = Metrics(BUILT_IN)


@torch.no_grad()
def measure(names: Iterable[str], original: Tensor, decoded: Tensor) -> dict[str, float | None]:
    values: dict[str, float | None] = {}
    for name in names:
        try:
            # Copies, since somebody's metric may scale its input in place.
            value = METRICS[name](original.clone(), decoded.clone())
            values[name] = None if value is None else float(value)
        except Exception as error:
            raise RunError(f"the metric '{name}' failed: {describe(error)}") from error
    return values


def bytes_per_pixel(names: Iterable[str]) -> int:
    """The memory that scoring takes. A user's metric is taken to need what MS-SSIM does."""
    return 70 if set(names) <= {"psnr-rgb"} else 300
