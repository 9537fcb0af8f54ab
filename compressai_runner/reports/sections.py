"""Groups curves by the images they were measured on, and compares each group with its anchors."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from compressai_runner.config.difference import distinctions, label
from compressai_runner.curves.compare.bdrate import BdRate, RateGap, compare
from compressai_runner.curves.compare.interpolation import Rules
from compressai_runner.curves.compare.rates import in_one_unit
from compressai_runner.curves.compare.settings import check_settings
from compressai_runner.curves.named import bare_anchor, called, read_curves
from compressai_runner.curves.of_runs.curves import shared_settings
from compressai_runner.curves.read.headings import Columns
from compressai_runner.curves.result.image_sets import ImageSet, OtherImages, may_match
from compressai_runner.curves.result.measures import Measure, NoBdRate, is_of_a_band
from compressai_runner.curves.result.remarks import remarks
from compressai_runner.curves.result.result import Result, measure_in, shared_rate_key
from compressai_runner.reports.anchoring import Named, is_codec
from compressai_runner.reports.measuring import Resources
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError

Names = Sequence[str | Path]


@dataclass(frozen=True)
class Comparison:
    """One curve against one anchor in one metric.

    `outcome` is the BD-rate, a single point's gap in rate, or why there is neither.
    """

    anchor: Result
    test: Result
    metric: str
    outcome: BdRate | RateGap | str


@dataclass
class Section:
    """The curves that were measured on one set of images, and their comparisons."""

    tests: list[Result]
    anchors: list[Result] = field(default_factory=list)
    #: Each anchor with each of its tests. `jpeg` may be measured for one and published for another.
    pairs: list[tuple[Result, Result]] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The comparisons of the variants with the baseline.
    ablation: list[Comparison] = field(default_factory=list)

    @property
    def curves(self) -> list[Result]:
        return [*self.tests, *self.anchors]

    @property
    def baseline(self) -> Result | None:
        return self.ablation[0].anchor if self.ablation else None

    @property
    def images(self) -> ImageSet:
        """The most complete description of the images that any of the curves has."""
        known = (curve.images for curve in self.curves)
        return max(known, key=lambda i: [*map(bool, (i.standard, i.fingerprint, i.path, i.claim))])

    @property
    def metrics(self) -> list[str]:
        """The metrics of the tests (or else of the anchors), with the PSNRs first."""
        names = dict.fromkeys(name for c in self.tests or self.anchors for name in c.metrics)
        found = (name for name in names if not is_of_a_band(name))
        return sorted(found, key=lambda name: (name != "psnr-rgb", not name.startswith("psnr")))

    @property
    def remarks(self) -> list[str]:
        """What every table of these curves must say."""
        return remarks(self.curves)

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
    results: Names,
    anchors: Names,
    rules: Rules,
    columns: Columns | None = None,
    baseline: str | None = None,
) -> list[Section]:
    """Read the curves, group them by their images, and compare them with anchors and baseline."""
    columns = columns or Columns()
    codecs = [name for name in results if is_codec(name)]
    if len(codecs) == len(results):  # there are no images, so these can only be published
        codecs = [name for name in codecs if not bare_anchor(name)]
        if codecs:
            raise InputError(f"there are no images to measure {codecs[0]} on. Name a result too.")
    sections = by_images(read_curves([name for name in results if name not in codecs], columns))
    named = [Named(name, columns) for name in (*codecs, *anchors)]
    columns.check_used()
    for number, each in enumerate(named):
        refusals = [add(section, each, as_anchor=number >= len(codecs)) for section in sections]
        if refusals[0] and all(refusals):
            raise refusals[0]
    for section in sections:
        if not anchors and len(section.tests) > 1:
            is_codec_first = codecs[:1] == [results[0]] and not section.notes
            first = section.tests[-len(codecs) if is_codec_first else 0]
            if baseline or first.is_trained:
                first = _baseline(section.tests, baseline) or first
            section.anchors, section.pairs = [first], [(first, test) for test in section.tests]
        conclude(section, rules, baseline)
    if baseline and not any(called(section.curves, baseline) for section in sections):
        names = listed(list(dict.fromkeys(f"'{c.name}'" for s in sections for c in s.curves)))
        raise InputError(f"there is no curve '{baseline}' to be the baseline. There are: {names}.")
    return sections


def add(
    section: Section, named: Named, as_anchor: bool = True, resources: Resources | None = None
) -> OtherImages | None:
    """Add what a name means on a section's images. If it means nothing, note and return why.

    Each test gets the anchor that `bdrate` would give it. One for which there is none, since it
    says too little of its images, gets that of the test which says most.
    """
    lead = max(section.tests, key=lambda curve: (bool(curve.images.key), bool(curve.images.path)))
    try:
        usual = named.on(lead, section.metrics, resources)
    except OtherImages as refusal:
        section.notes.append(f"{named.name} is left out here: {refusal}")
        return refusal
    if not as_anchor:
        section.tests += usual
        return None
    section.anchors += usual
    for test in section.tests:
        own = usual
        if named.is_codec and test.images.key:
            with contextlib.suppress(OtherImages):
                own = named.on(test, section.metrics, resources)
        if own[0].published != usual[0].published:
            section.notes.append(
                f"{test.name} is compared with {own[0].label}, and {lead.name} with "
                f"{usual[0].label}. For one anchor, write {named.name}@{test.images.standard}."
            )
        section.anchors += own
        section.pairs += [(anchor, test) for anchor in own]
    return None


def conclude(section: Section, rules: Rules, baseline: str | None = None) -> None:
    """Compare a section's tests with their anchors, and its variants with the baseline.

    `baseline` is a curve's name. By default it is the first trained anchor, or a study's own
    baseline, or else the first trained result.
    """
    _settle_curves(section, rules)
    section.comparisons = list(_compared(section, section.pairs, rules))
    trained = [curve for curve in (*section.anchors, *section.tests) if curve.is_trained]
    chosen = _baseline([curve for curve in section.anchors if curve.is_trained] or trained, None)
    if baseline:
        chosen = _baseline(section.curves, baseline) or chosen
    if chosen:
        variants = trained if chosen.is_trained else section.tests
        others = [(chosen, curve) for curve in variants if curve is not chosen]
        section.ablation = list(_compared(section, others, rules))


def _baseline(curves: list[Result], name: str | None) -> Result | None:
    """Return the curve of this name or, without one, a study's baseline or else the first curve."""
    if name:
        return next(iter(called(curves, name)), None)
    return next((curve for curve in curves if curve.is_baseline), curves[0] if curves else None)


def _settle_curves(section: Section, rules: Rules) -> None:
    """Drop repeated curves, bring the rest into one unit, and give each a name of its own.

    A curve repeats if a file is named twice, or as both a result and an anchor.
    """

    def key(curve: Result) -> str:
        return repr((curve.name, [point.means for point in curve.points]))

    once: dict[str, Result] = {}
    for curve in section.anchors + section.tests:
        once.setdefault(key(curve), curve)
    curves = _told_apart(in_one_unit([*once.values()]))
    if section.images.key:
        curves = [
            c if c.images.key else replace(c, name=f"{c.name} (images unknown)") for c in curves
        ]
    settled, count = dict(zip(once, curves, strict=True)), len({*map(key, section.anchors)})
    paired = {(key(anchor), key(test)) for anchor, test in section.pairs}
    pairs = itertools.product(list(once)[:count], list(once)[count:])
    section.pairs = [(settled[a], settled[b]) for a, b in pairs if (a, b) in paired]
    section.anchors, section.tests = curves[:count], curves[count:]
    section.notes += section.remarks
    for curve, other in itertools.combinations(curves, 2):
        notes = check_settings(curve, other, rules.across_protocols)
        section.notes += [note for note in notes if note not in section.notes]
    for curve in section.curves:
        if lacking := [section.measure(m).title for m in section.metrics if m not in curve.metrics]:
            section.notes.append(
                f"{curve.label} has no {' or '.join(lacking)}, so it is not in the charts and "
                f"BD-rates for {'that' if len(lacking) == 1 else 'those'}."
            )
        if not (shared_rate_key(curves) or curve.has(section.curves[0].rate_key)):
            section.notes.append(f"{curve.label} is in no chart, since its rate has another unit.")


def _compared(
    section: Section, pairs: list[tuple[Result, Result]], rules: Rules
) -> Iterator[Comparison]:
    for metric, (anchor, test) in itertools.product(section.metrics, pairs):
        if metric not in anchor.metrics:
            continue
        try:
            if metric not in test.metrics:
                raise NoBdRate(f"{test.name} has no {Measure(metric).title}.")
            yield Comparison(anchor, test, metric, compare(anchor, test, metric, rules))
        except NoBdRate as reason:
            yield Comparison(anchor, test, metric, f"No BD-rate: {reason}")


def by_images(curves: list[Result]) -> list[Section]:
    """Group curves into one section for each set of images, with no anchors yet."""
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
    places = {id(curve): place for place, curve in enumerate(curves)}
    for section in sections:
        section.tests.sort(key=lambda curve: places[id(curve)])
    return sections


def _told_apart(curves: list[Result]) -> list[Result]:
    """Rename curves that share a label, by adding the settings that differ or else their origin."""
    curves = list(curves)
    for shown, count in Counter(curve.label for curve in curves).items():
        places = [n for n, curve in enumerate(curves) if curve.label == shown and count > 1]
        twins = [curves[n] for n in places]
        choices = (
            [label(keys) for keys in distinctions([shared_settings(curve) for curve in twins])],
            [label(keys) for keys in distinctions([curve.video for curve in twins])],
            [Path(curve.origin).name for curve in twins],
            [curve.origin for curve in twins],
        )
        extras = next((c for c in choices if all(c) and len(set(c)) == count), choices[-1])
        for place, extra in zip(places, extras, strict=True):
            curves[place] = replace(curves[place], name=f"{curves[place].name} ({extra})")
    return curves
