"""The metrics: measures of quality between an original and its decoded version.

To add a built-in one, put its record into `_BUILT_IN`.
"""

import inspect
import math
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from compressai_runner.curves.result.measures import Measure, standard_name
from compressai_runner.media import quality
from compressai_runner.media.medium import ClipMetric, Medium
from compressai_runner.media.samples import RGB8
from compressai_runner.perceptual import distances, scores, sets, vmaf
from compressai_runner.support.errors import (
    InputError,
    RunError,
    describe,
    is_out_of_memory,
    suggest,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_OTHER_COLUMNS = (
    *("point", "name", "width", "height", "digest", "conversions", "ms-ssim-db-rgb"),
    *("bytes", "header_bytes", "payload_bytes", "bpp", "bpp-payload", "bpp-estimate"),
    *("encoding_time", "decoding_time"),
)
_WITH_PSNR = dict.fromkeys(("max-error", "spectral-angle"), "psnr-rgb")


@dataclass(frozen=True)
class Metric:
    """All that scoring knows of one metric. The defaults are those of a registered one."""

    measure: Measure
    #: A function of the original and the decoded pixels, or a `ClipMetric`.
    function: Any
    #: The further argument that the function takes, if any.
    takes: Literal["peak", "device", None] = None
    #: Whether the function takes the Inception features of a whole set, and so fills no row.
    is_of_set: bool = False
    #: Whether worker processes may compute it, which have no GPU and none of a user's code.
    in_workers: bool = False
    #: The kind of medium that it is limited to, if any.
    only_for: str | None = None
    #: An image of more pixels than this is scored in strips, which take little memory.
    in_strips_above: float = math.inf
    #: Returns the bytes that it takes on the device, for an image of so many pixels.
    device_memory: Callable[[int], int] | None = None
    #: Describes its pretrained network, and fetches missing weights. A metric that has one takes
    #: only 8-bit RGB, and is measured only on request.
    network: Callable[[], dict[str, str]] | None = None
    #: Says why an image of some width and height has no value.
    size_problem: Callable[[int, int], str | None] | None = None

    def check(self, medium: Medium) -> None:
        """Raise InputError if it does not suit the medium, or lacks its packages or weights."""
        name = self.measure.name
        if self.network and medium.samples != RGB8:
            raise InputError(
                f"{name} is a measure of 8-bit RGB, not of {medium.samples}. Leave it out."
            )
        if self.only_for not in (None, medium.kind):
            other = "there is vmaf" if medium.is_streamed else "there are lpips and dists"
            raise InputError(f"{name} is a measure of {self.only_for}. For {medium.kind}, {other}.")
        if self.network:
            self.network()

    def identity(self) -> str:
        """Return text that changes whenever its values might, or random text if that is unknown."""
        if self.measure.name in _BUILT_IN:
            return repr(self.network()) if self.network else ""
        try:
            source = inspect.getsource(inspect.getmodule(self.function) or self.function)
            return source + self.function.__qualname__
        except (OSError, TypeError, AttributeError):
            return uuid.uuid4().hex

    def on(self, medium: Medium, device: torch.device) -> Any:
        """Return what `Medium.score` is given to measure it."""
        if isinstance(self.function, ClipMetric):
            return self.function
        offered: dict[str, Any] = {"peak": medium.samples.peak, "device": device}
        return partial(self._value, **{k: v for k, v in offered.items() if k == self.takes})

    @torch.no_grad()
    def _value(self, original: Tensor, decoded: Tensor, **further: Any) -> float | None:
        try:
            # Copies, since somebody's metric may scale its input in place.
            value = self.function(original.clone(), decoded.clone(), **further)
            return None if value is None else float(value)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise RunError(f"the metric '{self.measure.name}' failed: {describe(error)}") from error


def _distance(name: str) -> Metric:
    return Metric(
        Measure.named(name),
        partial(scores.score, name),
        takes="device",
        device_memory=scores.memory_for,
        network=partial(distances.describe, name),
        size_problem=partial(scores.size_problem, name),
    )


_plain = partial(Metric, takes="peak", in_workers=True)
_of_clip = partial(Metric, only_for="video", in_workers=True, size_problem=vmaf.size_problem)
_of_set = partial(Metric, only_for="images", is_of_set=True)
_BUILT_IN = {
    metric.measure.name: metric
    for metric in (
        _plain(Measure.named("psnr-rgb"), quality.psnr, in_strips_above=0),
        _plain(Measure.named("ms-ssim-rgb"), quality.ms_ssim, in_strips_above=quality.MAX_WHOLE),
        *map(_distance, distances.NAMES),
        _of_clip(Measure.named("vmaf"), ClipMetric(vmaf.Vmaf), network=vmaf.describe),
        _of_set(Measure.named("fid"), sets.fid, network=partial(sets.describe, "fid")),
        _of_set(Measure.named("kid"), sets.kid, network=partial(sets.describe, "kid")),
    )
}


class MetricRegistry(dict[str, Metric]):
    """The measures of quality, by name. `@METRICS.register(name)` adds one."""

    def register(
        self, name: str, *, unit: str = "", better: Literal["higher", "lower"] | None = None
    ) -> Callable[[Function], Function]:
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
            ValueError: If the name is a built-in metric's or another column's in result files, or
                if `better` is another word.
        """
        if name in _OTHER_COLUMNS or standard_name(name) in _BUILT_IN | _WITH_PSNR:
            raise ValueError(f"'{name}' is built in. Choose another name, such as 'my-{name}'.")
        if better not in ("higher", "lower", None):
            raise ValueError(f"`better` is 'higher' or 'lower', not {better!r}.")
        implied = Measure.named(name)
        measure = Measure(name, unit or implied.unit, better or implied.better)

        def decorator(function: Function) -> Function:
            self[name] = Metric(measure, function)
            return function

        return decorator

    def chosen(self, names: Iterable[str] | None) -> list[str]:
        """Put names of metrics into the order in which results have them.

        Args:
            names: None for all but `lpips`, `dists`, `vmaf`, `fid` and `kid`, which are measured
                only on request. PSNR is always added.

        Returns:
            The registered spelling of each.

        Raises:
            InputError: If one is not registered.
        """
        spellings = _WITH_PSNR | {standard_name(name): name for name in self}
        wanted = {"psnr-rgb"}
        for name in names or [name for name in self if not self[name].network]:
            if name not in self and standard_name(name) not in spellings:
                raise InputError(f"there is no metric '{name}'. {suggest(name, self)}")
            wanted.add(name if name in self else spellings[standard_name(name)])
        found = [name for name in self if name in wanted]
        return sorted(found, key=lambda name: bool(self[name].network))


METRICS = MetricRegistry(_BUILT_IN)


def declared(name: str) -> Measure:
    """Return a metric's unit and direction. Those of any other name are unknown."""
    return METRICS[name].measure if name in METRICS else Measure(name)


def added_metrics() -> list[str]:
    """Return the names of the metrics that users have registered."""
    return [name for name in METRICS if name not in _BUILT_IN]
