"""Parses a metric's name (`valid.loss`) or a condition (`valid.psnr >= 30`), without `eval`."""

import math
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

from compressai_runner.scoring.metrics import declared
from compressai_runner.support.errors import InputError, closest, suggest

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_CONDITION = re.compile(rf"([^<>=!]+)({'|'.join(_COMPARISONS)})\s*({_NUMBER})\s*")
# Unless a metric was registered with a direction, the first of these words in its name decides.
_DIRECTIONS = {
    "min": ("loss", "bpp", "mse", "mae", "error", "time", "lpips", "distortion"),
    "max": ("psnr", "ssim", "accuracy", "auc", "f1", "precision", "recall", "iou", "dice"),
}


class MetricName:
    """A metric's name, as `loader.metric`. `key` is the config key that error messages name."""

    def __init__(self, text: str, key: str | None = None) -> None:
        self.text, self.key = text.strip(), key
        self.loader, _, self.name = self.text.partition(".")
        if not self.loader or not self.name or re.search(r"[<>=]", text):
            raise InputError(
                f"'{text}' is not a metric. Write loader.metric, as in valid.loss.", key
            )

    def check(self, known: Mapping[str, Collection[str] | None]) -> None:
        """Raise `InputError` unless this metric is among the `known` names, given by loader.

        A loader whose metrics are not known yet maps to None, and accepts any name.
        """
        if self.loader not in known:
            cure = suggest(self.loader, known)
            raise InputError(f"'{self.text}' names no loader of this run. {cure}", self.key)
        names = known[self.loader]
        if names is not None and self.name not in names:
            match = closest(self.name, names)
            guess = f" Did you mean '{self.loader}.{match}'?" if match else ""
            real = ", ".join(names) or "no metrics"
            raise InputError(
                f"there is no '{self.text}'; {self.loader} has {real}.{guess}", self.key
            )

    def read(self, epoch_metrics: Mapping[str, Mapping[str, Any]]) -> float | None:
        """Return the metric's value, or None if its loader has not run in this epoch."""
        if self.loader not in epoch_metrics:
            return None
        self.check(epoch_metrics)
        return float(epoch_metrics[self.loader][self.name])


class Monitor(MetricName):
    """A metric's name with a `mode`, `min` or `max`, that says which direction is better."""

    def __init__(self, text: str, mode: str | None = None, key: str | None = None) -> None:
        super().__init__(text, key)
        name = self.name.lower()
        guess = next((m for m, words in _DIRECTIONS.items() if any(map(name.count, words))), None)
        self.mode = mode or {1: "max", -1: "min", 0: guess}[declared(self.name).sign]

    def check(self, known: Mapping[str, Collection[str] | None]) -> None:
        super().check(known)
        if known[self.loader] is not None:  # until then, the name may simply be misspelt
            self.check_direction()

    def check_direction(self) -> None:
        """Raise `InputError` if no mode was given and none could be inferred."""
        if self.mode is None:
            raise InputError(f"is a higher '{self.text}' better? Set mode to max or min.", self.key)

    def badness(self, value: float) -> float:
        """Convert a value to a sort key in which lower is better, and NaN is worst."""
        return math.inf if math.isnan(value) else -value if self.mode == "max" else value


class Condition(MetricName):
    """A comparison of a metric with a number, such as `valid.psnr >= 30`."""

    def __init__(self, text: str, key: str | None = None) -> None:
        if not (match := _CONDITION.fullmatch(text)):
            raise InputError(f"'{text}' is not a condition such as 'valid.psnr >= 30'.", key)
        super().__init__(match[1], key)
        self._compare, self._limit = _COMPARISONS[match[2]], float(match[3])

    def holds(self, epoch_metrics: Mapping[str, Mapping[str, Any]]) -> bool:
        """Return whether the condition is met.

        It is not if its loader has not run in this epoch.
        """
        value = self.read(epoch_metrics)
        return value is not None and self._compare(value, self._limit)


def default_metric(loaders: Collection[str]) -> str:
    """Return the name of the first validation loader's loss, or else of the first loader's."""
    return f"{next((n for n in loaders if n.startswith('valid')), next(iter(loaders)))}.loss"
