"""Gathers what FID and KID need, which are measures of a whole set and have no value in a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compressai_runner.curves.result.result import Row
from compressai_runner.perceptual import inception, sets
from compressai_runner.scoring.metrics import Metric


class SetMeasures:
    """Keeps the features of each image's patches, until a rate point's images are all there."""

    def __init__(self, metrics: Mapping[str, Metric], device: torch.device) -> None:
        self._functions = {name: each.function for name, each in metrics.items() if each.is_of_set}
        self.names, self._device = list(self._functions), device
        #: By rate point, which is None for the originals, and by the original's digest.
        self.features: dict[tuple[int | None, str], Tensor] = {}
        #: The values of the rate points that are concluded.
        self.scores: dict[int, dict[str, float | None]] = {}

    def add(self, point: int, item: Any, decoded: Tensor) -> None:
        """Take an image as a rate point has decoded it."""
        if not self.names:
            return
        if (None, digest := item.digest) not in self.features:
            self.features[None, digest] = inception.patch_features(item.pixels, self._device)
        self.features[point, digest] = inception.patch_features(decoded, self._device)

    def conclude(self, point: int, digests: Sequence[str]) -> dict[str, float | None]:
        """Return a rate point's values on these images, and free its features."""
        if self.names and point not in self.scores:
            # Sorted, since KID draws subsets, and must not depend on names or ranks.
            real, fake = (
                torch.cat([self.features[side, digest] for digest in sorted(digests)])
                for side in (None, point)
            )
            self.scores[point] = {name: each(real, fake) for name, each in self._functions.items()}
            self.features = {key: each for key, each in self.features.items() if key[0] != point}
        return self.scores.get(point, {})

    def facts(self, rows: Sequence[Row]) -> dict[str, dict[str, Any]]:
        """Return each measure's count of `patches`, and a sentence if the set is `too_small`."""
        found: dict[str, dict[str, Any]] = {}
        for name in self.names:
            count = sum(len(inception.patch_corners(r["height"], r["width"])) for r in rows)
            found[name] = {"patches": count}
            if problem := sets.set_problem(name, count):
                found[name]["too_small"] = problem
        return found
