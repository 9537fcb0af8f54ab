"""Groups curves by the images they were measured on, and compares each group with its anchors."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from compressai_runner.config.difference import distinctions, label
from compressai_runner.curves.bdrate import BdRate, NoBdRate, compare
from compressai_runner.curves.image_sets import ImageSet, OtherImages, may_match
from compressai_runner.curves.measures import Measure
from compressai_runner.curves.named import anchors_for, read_curves
from compressai_runner.curves.result import Result, measure_in
from compressai_runner.curves.runs import shared_settings
from compressai_runner.curves.video_settings import check_settings


@dataclass(frozen=True)
class Comparison:
    """One curve against one anchor in one metric.

    `outcome` is the BD-rate, or why there is none.
    """

    anchor: Result
    test: Result
    metric: str
    outcome: BdRate | str


@dataclass
class Section:
    """The curves that were measured on one set of images, and their comparisons."""

    tests: list[Result]
    anchors: list[Result] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def curves(self) -> list[Result]:
        return [*self.tests, *self.anchors]

    @property
    def images(self) -> ImageSet:
        """The most complete description of the images that any of the curves has."""
        known = (curve.images for curve in self.curves)
        return max(known, key=lambda i: (bool(i.standard), bool(i.fingerprint), bool(i.path)))

    @property
    def metrics(self) -> list[str]:
        """The metrics of the tests (or else of the anchors), with the PSNRs first."""
        found = dict.fromkeys(
            name for curve in self.tests or self.anchors for name in curve.metrics
        )
        return sorted(found, key=lambda name: (name != "psnr-rgb", not name.startswith("psnr")))

    def measure(self, metric: str) -> Measure:
        """Return a metric's title, unit and direction, as the curves declare them."""
        return measure_in(self.curves, metric)

    def main_figure(self, test: Result) -> BdRate | None:
        """Return a curve's BD-rate against the first anchor in the first metric, if it has one."""
        for each in self.comparisons:
            first = each.anchor is self.anchors[0] and each.metric == self.metrics[0]
            if first and each.test is test and isinstance(each.outcome, BdRate):
                return each.outcome
        return None


def build_sections(
    results: Sequence[str | Path], anchors: Sequence[str | Path], method: str
) -> list[Section]:
    """Read the curves, group them by their images, and compute BD-rates against the anchors."""
    sections = _by_images(read_curves(results))
    for name in anchors:
        tests = [section.tests[0] for section in sections]
        for section, found in zip(sections, anchors_for(name, tests), strict=True):
            if isinstance(found, OtherImages):
                section.notes.append(f"{name} is left out here: {found}")
            else:
                section.anchors += found
    for section in sections:
        if not anchors and len(section.tests) > 1:
            section.anchors = section.tests[:1]
        section.anchors = _once(section.anchors)
        section.tests = _once(section.anchors + section.tests)[len(section.anchors) :]
        named = _told_apart(section.curves)
        section.tests, section.anchors = named[: len(section.tests)], named[len(section.tests) :]
        for curve, other in itertools.combinations([*section.anchors, *section.tests], 2):
            section.notes += [n for n in check_settings(curve, other) if n not in section.notes]
        section.comparisons = [
            Comparison(anchor, test, metric, _outcome(anchor, test, metric, method))
            for metric in section.metrics
            for anchor in section.anchors
            for test in section.tests
            if metric in test.metrics and metric in anchor.metrics
        ]
        section.notes += [
            f"{anchor.label} has no {Measure(metric).title} to compare with."
            for anchor in section.anchors
            for metric in section.metrics
            if metric not in anchor.metrics
        ]
    return sections


def _by_images(curves: list[Result]) -> list[Section]:
    # `vtm` among the results means the one on the results' images, not one for each set.
    sets = {curve.images.standard for curve in curves if not curve.published}
    placed = {c.name for c in curves if c.published and c.images.standard in sets}
    curves = [
        c for c in curves if not c.published or c.images.standard in sets or c.name not in placed
    ]
    sections: list[Section] = []
    for curve in sorted(curves, key=lambda curve: curve.images.key is None):
        fitting = [s for s in sections if may_match(s.images, curve.images)]
        alike = [s for s in fitting if s.images.key == curve.images.key]
        # A file that does not name its images joins a set only where there is just one choice.
        homes = alike or (fitting if curve.images.key is None and len(fitting) == 1 else [])
        if homes:
            homes[0].tests.append(curve)
        else:
            sections.append(Section([curve]))
    return sections


def _once(curves: list[Result]) -> list[Result]:
    """Drop repeated curves, as when a file is named twice, or as both a result and an anchor."""
    found: dict[str, Result] = {}
    for curve in curves:
        found.setdefault(repr((curve.name, [point.means for point in curve.points])), curve)
    return list(found.values())


def _told_apart(curves: list[Result]) -> list[Result]:
    """Rename curves that share a name, by adding the settings that differ or else their origin."""
    curves = list(curves)
    for name, count in Counter(curve.name for curve in curves).items():
        places = [n for n, curve in enumerate(curves) if curve.name == name and count > 1]
        twins = [curves[n] for n in places]
        choices = (
            [label(keys) for keys in distinctions([shared_settings(curve) for curve in twins])],
            [label(keys) for keys in distinctions([curve.video for curve in twins])],
            ["published" if curve.published else Path(curve.origin).name for curve in twins],
            [curve.origin for curve in twins],
        )
        extras = next((c for c in choices if all(c) and len(set(c)) == count), choices[-1])
        for place, extra in zip(places, extras, strict=True):
            curves[place] = replace(curves[place], name=f"{name} ({extra})")
    return curves


def _outcome(anchor: Result, test: Result, metric: str, method: str) -> BdRate | str:
    try:
        return compare(anchor, test, metric, method)
    except NoBdRate as reason:
        return f"No BD-rate: {reason}"
