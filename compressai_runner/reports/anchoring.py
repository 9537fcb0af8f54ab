"""Finds what a name means on a result's images: a file's curve, a published one, or a codec's."""

import contextlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from compressai_runner.curves import anchors
from compressai_runner.curves.headings import Columns
from compressai_runner.curves.image_sets import OtherImages, check_same, may_match
from compressai_runner.curves.named import bare_anchor, read_curves
from compressai_runner.curves.result import Result
from compressai_runner.curves.result_file import read_result
from compressai_runner.reports.measuring import QUICK, NotAtHand, measured
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

# The published curves whose codecs are built in. `vtm` is measured only if QPs or options follow.
_ALSO_CODECS = (*QUICK, "jpeg2000", "x264", "x265")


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
    """A curve that the user has named, whose meaning depends on the images of the other curves."""

    def __init__(self, name: str | Path, columns: Columns | None = None) -> None:
        self.name = name
        self._is_codec, self._published = is_codec(name), bare_anchor(name)
        self._read = [] if self._is_codec or self._published else read_curves([name], columns)

    def on_each(
        self, tests: Sequence[Result], metrics: Collection[str] = ()
    ) -> list[list[Result] | OtherImages]:
        """For each test curve, return the curves that the name means on its images, or why none.

        A codec is measured in `metrics`, or else in the test's. If the name fits none of the tests,
        the first reason is raised.
        """
        found: list[list[Result] | OtherImages] = []
        for test in tests:
            try:
                found.append(self._on(test, metrics or test.metrics))
            except OtherImages as refusal:
                found.append(refusal)
        if isinstance(first := found[0], OtherImages) and not any(type(f) is list for f in found):
            raise first
        return found

    def _on(self, test: Result, metrics: Collection[str]) -> list[Result]:
        if self._is_codec:
            return [self._codec_on(test, metrics)]
        if self._published:
            return [anchors.anchor_for(self._published, test)]
        fitting = [curve for curve in self._read if may_match(curve.images, test.images)]
        if not fitting:
            check_same([(str(self.name), self._read[0].images), (test.origin, test.images)])
        return fitting

    def _codec_on(self, test: Result, metrics: Collection[str]) -> Result:
        """Return the codec's curve: a run's own, or else one measured now, or else published."""
        name, published = self._published or str(self.name), anchors.anchors_on(test.images)
        if name in published and name not in QUICK:  # x264 on UVG would take hours
            return published[name]
        own = _references(name, test)
        if complete := [curve for curve in own if {*metrics} <= {*curve.metrics}]:
            return complete[0]
        try:
            return measured(name, test, metrics)
        except NotAtHand as reason:
            if own or name in published:
                return own[0] if own else published[name]
            if self._published and not (test.images.standard or test.images.fingerprint):
                return anchors.anchor_for(name, test)  # which asks for the set
            raise NotAtHand(
                f"{name} cannot be measured on the {test.images.noun}s of {test.name}: {reason} "
                f"Measure it where they are, and name its file: compressai-runner evaluate {name} "
                "--data FOLDER --out anchor.json"
            ) from None


def _references(name: str, test: Result) -> list[Result]:
    """Return the curves of JPEG, WebP or x264 that the test's runs measured on these images."""
    found = []
    for run in test.runs if name in _ALSO_CODECS else ():
        with contextlib.suppress(InputError):
            found.append(read_result(RunFolder(run).reference(str(test.images.loader), name)))
            if may_match(found[-1].images, test.images):
                return found[-1:]
    return []
