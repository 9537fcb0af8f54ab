"""The metrics: measures of quality between an original and its decoded version.

To add a built-in one, register a function at the end of this file, as a user would. Those that are
measured only on request are in `perceptual.py`.
"""

from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

from compressai_runner.curves.result.measures import Measure
from compressai_runner.media.quality import ms_ssim, psnr
from compressai_runner.scoring import perceptual
from compressai_runner.support.errors import InputError, RunError, describe, suggest

Metric = Callable[..., float | None]

_OTHER_COLUMNS = (
    *("point", "name", "width", "height", "digest", "conversions", "ms-ssim-db-rgb"),
    *("bytes", "header_bytes", "payload_bytes", "bpp", "bpp-payload", "bpp-estimate"),
    *("encoding_time", "decoding_time"),
)
#: They are told the samples' peak, and need no GPU, so worker processes compute them too.
CLASSIC = ("psnr-rgb", "ms-ssim-rgb")
_SPELLINGS = {"psnr": "psnr-rgb", "ms-ssim": "ms-ssim-rgb", "ms_ssim": "ms-ssim-rgb"}
_SPELLINGS |= dict.fromkeys(("max-error", "spectral-angle"), "psnr-rgb")  # they come with it


class MetricRegistry(dict[str, Metric]):
    """The measures of quality, by name. `@METRICS.register(name)` adds one."""

    def __init__(self) -> None:
        super().__init__(zip(CLASSIC, (psnr, ms_ssim), strict=True))
        self._declared: dict[str, Measure] = {}

    def register(
        self, name: str, *, unit: str = "", better: Literal["higher", "lower"] | None = None
    ) -> Callable[[Metric], Metric]:
        """Add a metric to every result, log, monitor, anchor and report from now on.

        Args:
            name: Its key in result files. A run logs it as `<loader>.<name>`.
            unit: What its values are in, such as `dB`, for tables and axes.
            better: `"higher"` or `"lower"`. Without it, a monitor goes by the name or needs a
                `mode`, and a BD-rate goes by the slope of the anchor.

        Returns:
            A decorator for a function of the original and the decoded pixels, each uint8 of
            (3, height, width) on the CPU. It returns a number, or None where it does not apply.

        Raises:
            ValueError: If the name has a meaning in result files, or `better` is another word.
        """
        if name in CLASSIC or name in _OTHER_COLUMNS:
            raise ValueError(f"'{name}' has a meaning in result files already. Choose another.")
        if better not in ("higher", "lower", None):
            raise ValueError(f"`better` is 'higher' or 'lower', not {better!r}.")

        def decorator(metric: Metric) -> Metric:
            implied = Measure.named(name)
            self[name] = metric
            self._declared[name] = Measure(name, unit or implied.unit, better or implied.better)
            return metric

        return decorator

    def chosen(self, names: Iterable[str] | None) -> list[str]:
        """Put names of metrics into the order in which they were registered.

        Args:
            names: None for all that are registered. It may also name `lpips`, `dists`, `vmaf`,
                `fid` and `kid`, which are built in. PSNR is always added.

        Returns:
            The registered spelling of each.

        Raises:
            InputError: If one is not registered.
        """
        names = [name if name in self else name.lower() for name in names or self]
        names = [name if name in self else _SPELLINGS.get(name, name) for name in names]
        known = known_metrics(self)
        for name in names:
            if name not in known:
                raise InputError(f"there is no metric '{name}'. {suggest(name, known)}")
        return [name for name in known if name in names or name == "psnr-rgb"]


METRICS = MetricRegistry()


def known_metrics(registry: MetricRegistry = METRICS) -> list[str]:
    """Return the names of the registered metrics, and then of the perceptual ones."""
    return list(dict.fromkeys([*registry, *perceptual.NAMES]))


def is_perceptual(name: str) -> bool:
    """Return whether a metric is a built-in perceptual one. A registered one takes its place."""
    return name in perceptual.NAMES and name not in METRICS


def declared(name: str) -> Measure:
    """Return a metric's unit and direction, as it was registered or else as its name tells."""
    if name not in METRICS:
        return Measure.named(name) if is_perceptual(name) else Measure(name)
    return METRICS._declared.get(name, Measure.named(name))


def added_metrics() -> list[str]:
    """Return the names of all registered metrics but PSNR and MS-SSIM."""
    return [name for name in METRICS if name not in CLASSIC]


@torch.no_grad()
def measure(name: str, original: Tensor, decoded: Tensor, peak: int) -> float | None:
    """Compute one metric, and name it in the error if it fails."""
    try:
        # Copies, since somebody's metric may scale its input in place.
        value = METRICS[name](original.clone(), decoded.clone(), *[peak] * (name in CLASSIC))
        return None if value is None else float(value)
    except Exception as error:
        raise RunError(f"the metric '{name}' failed: {describe(error)}") from error
