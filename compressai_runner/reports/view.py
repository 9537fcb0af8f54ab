"""The part of the curves that a report's charts show, where the user chooses it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from compressai_runner.curves.result.measures import axis_of
from compressai_runner.support.console import listed, warn
from compressai_runner.support.errors import InputError
from compressai_runner.visuals.charts import Chart, Range, height_range


@dataclass(frozen=True)
class View:
    """Holds the ranges of the axes and the rates of the inset. None leaves one to the data."""

    rates: Range | None = None
    #: By metric. The key "" stands for each section's first.
    qualities: Mapping[str, Range] = field(default_factory=dict)
    inset: Range | None = None

    @classmethod
    def checked(cls, rates: Any, qualities: Any, inset: Any) -> "View":
        """Build a view from the arguments of `report`, or raise InputError."""
        if not isinstance(qualities, Mapping):
            qualities = {} if qualities is None else {"": qualities}
        by_metric = {axis_of(key): _range(each, "quality") for key, each in qualities.items()}
        pairs = (rates, "rate"), (inset, "the inset")
        rates, inset = (None if each is None else _range(each, of) for each, of in pairs)
        return cls(rates, by_metric, inset)

    def check_metrics(self, metrics: Sequence[str]) -> None:
        """Raise InputError if a range is for a metric that no chart shows."""
        if unknown := self.qualities.keys() - {"", *metrics}:
            name, known = min(unknown), listed(list(dict.fromkeys(metrics)))
            raise InputError(f"there is a range for {name}, but no chart. There are: {known}.")

    def applied(self, chart: Chart, metric: str, is_first: bool, results: int) -> Chart:
        """Return a chart of curves with this view's ranges. A range without a curve is not used.

        The first `results` series are the results, and the others are anchors.
        """
        assert chart.ranges
        chosen = self.qualities.get(metric) or (self.qualities.get("") if is_first else None)
        across, up = _filled(chart, self.rates) or chart.ranges
        if inset := _filled(chart, self.inset):
            # Only the nearest anchor, since a range that reaches down to JPEG enlarges nothing.
            rates, own = inset[0], chart.series[:results]
            anchors = [each for each in chart.series[results:] if height_range([each], rates)]
            heights = filter(None, (height_range([*own, each], rates) for each in anchors))
            inset = rates, min(heights, key=lambda ends: ends[1] - ends[0], default=inset[1])
        return replace(chart, ranges=(across, chosen or up), inset=inset)


def _filled(chart: Chart, rates: Range | None) -> tuple[Range, Range] | None:
    """Return a range of rates with that of the curves' heights there, if any curve is."""
    if rates and (heights := height_range(chart.series, rates)):
        return rates, heights
    if rates:
        warn(f"no curve of {chart.title} has a rate from {rates[0]:g} to {rates[1]:g}")
    return None


def _range(given: Any, of: str) -> Range:
    try:
        low, high = map(float, [] if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -1e100 < low < high < 1e100:
        raise InputError(f"the range of {of} is two numbers, the lower first, and not {given}.")
    return low, high
