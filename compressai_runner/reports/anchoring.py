"""Finds what a name means on a result's images: a file's curve, a published one, or a codec's."""

import os
from collections.abc import Collection
from pathlib import Path

from compressai_runner.curves import anchors
from compressai_runner.curves.named import bare_anchor, read_curves
from compressai_runner.curves.read.headings import Columns
from compressai_runner.curves.result.image_sets import check_same, may_match
from compressai_runner.curves.result.result import Result
from compressai_runner.reports.measuring import QUICK, NotAtHand, Resources, measured
from compressai_runner.support.files import typed_path

# The published curves whose codecs are built in. `vtm` is measured only if QPs or options follow.
_ALSO_CODECS = (*QUICK, "jpeg2000")


def is_codec(name: str | Path) -> bool:
    """Return whether a name is that of a standard codec, which can be measured on any images."""
    if anchor := bare_anchor(name):
        return anchor in _ALSO_CODECS
    word = str(name).partition(":")[0]
    if not isinstance(name, str) or os.path.isfile(typed_path(name)) or {*word} & {*"@/.~"}:
        return False
    if os.path.isdir(name) and any(Path(name).glob("**/run.json")):
        return False
    from compressai_runner.codecs.sources import is_standard  # which imports torch

    return is_standard(name)


class Named:
    """A curve that the user has named, whose meaning depends on the images of the other curves.

    `on` is how every command finds or measures an anchor, so each gets the same one for a curve.
    """

    def __init__(self, name: str | Path, columns: Columns | None = None) -> None:
        self.name = name
        self.is_codec, self._published = is_codec(name), bare_anchor(name)
        self._read = [] if self.is_codec or self._published else read_curves([name], columns)
        self._measured: dict[str, Result] = {}

    def on(
        self, test: Result, metrics: Collection[str], resources: Resources | None = None
    ) -> list[Result]:
        """Return the curves that the name means on the images of `test`, or raise OtherImages.

        A codec is measured in at least these metrics.
        """
        if self.is_codec:
            return [self._codec_on(test, metrics, resources)]
        if self._published:
            return [anchors.anchor_for(self._published, test)]
        fitting = [curve for curve in self._read if may_match(curve.images, test.images)]
        if not fitting:
            check_same([(str(self.name), self._read[0].images), (test.origin, test.images)])
        return fitting

    def _codec_on(
        self, test: Result, metrics: Collection[str], resources: Resources | None
    ) -> Result:
        """Return the codec's curve as measured on these images, or else as published."""
        name, published = self._published or str(self.name), anchors.anchors_on(test.images)
        if name in published and name not in QUICK:
            return published[name]
        key = repr((test.conditions, sorted(metrics)))
        try:
            if key not in self._measured:
                self._measured[key] = measured(name, test, metrics, resources)
            return self._measured[key]
        except NotAtHand as reason:
            # The published x264 and x265 are tuned for the eye, and would flatter our own curve.
            if name in published and not (test.kind == "measured" and test.images.clips):
                return published[name]
            if self._published and not (test.images.standard or test.images.fingerprint):
                return anchors.anchor_for(name, test)  # which asks for the set
            other = f"\n{name}@{test.images.standard} is the published curve."
            raise NotAtHand(
                f"{name} cannot be measured on the {test.images.noun}s of {test.name}: {reason} "
                f"Measure it where they are, and name its file: compressai-runner evaluate {name} "
                f"--data FOLDER --out anchor.json{other if name in published else ''}"
            ) from None
