"""Reports a study's curves and BD-rates, as `report` of its folder would, from its record."""

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.config import grid
from compressai_runner.config.loading import located
from compressai_runner.curves.compare.bdrate import BdRate
from compressai_runner.curves.compare.interpolation import Rules
from compressai_runner.curves.grouping import grouped
from compressai_runner.curves.of_runs.curves import run_curves
from compressai_runner.curves.result import extending
from compressai_runner.curves.result.measures import Measure
from compressai_runner.curves.result.result import Result
from compressai_runner.data.loaders import folder_of, items_in
from compressai_runner.media.kinds import medium_of
from compressai_runner.reports import folder as report_folder
from compressai_runner.reports import sections, tables
from compressai_runner.reports.anchoring import Named
from compressai_runner.reports.measuring import Resources, keep_copy
from compressai_runner.reports.report import write_report
from compressai_runner.reports.sections import Section
from compressai_runner.reports.view import View
from compressai_runner.scoring.references import reference_codecs
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.study_record import StudyRecord
from compressai_runner.study.plan import Study
from compressai_runner.study.ranking import ranking_of
from compressai_runner.study.summary import Aim, Summary, aim_of, extent_of, show_members
from compressai_runner.study.table import as_text
from compressai_runner.support.console import say, warn
from compressai_runner.support.environment import expanded
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import json_file, slug
from compressai_runner.support.outputs import Loss, Output


def check_anchors(study: Study) -> None:
    """Refuse `study.anchors` if one of them cannot be read or built."""
    with located(study.origins), blaming(key="study.anchors"):
        for name in study.settings.anchors:
            if Named(name).is_codec:
                reference_codecs(name)


def conclude(study: Study, loaders: dict[str, Any], failed: Sequence[str]) -> dict[str, list[Path]]:
    """End a sweep with its reports, and return the result files by inference loader.

    `loaders` holds those loaders by their images' fingerprint, and `failed` the members' labels.
    """
    pairs = (pair for member in study.members for pair in member.images.items())
    present = {name: [i for _, i in own] for name, own in grouped(pairs, lambda p: p[0]).items()}
    conclusion = Conclusion(study.record(), present, loaders)
    conclusion.summary.note_failures(failed, len(study.members), "members")
    show_members(study)
    if conclusion.ranking:
        say(str(conclusion.ranking))
    try:
        results = {name: conclusion.report(name) for name in present}
    except InputError:
        conclusion.log(aim_of(study))  # or Aim would go on showing an earlier sweep's success
        raise
    for name in conclusion.sets[len(present) :]:  # their curves may have other names by now
        try:
            conclusion.report(name)
        except InputError:
            warn(f"the scores on {name} are not of the present members. Run `evaluate` on it again")
    conclusion.log(aim_of(study))
    if not conclusion.sets:
        say("There are no curves, since no member was scored on an `infer` loader.")
    return results


class Conclusion:
    """Writes a study's curves and reports, one set after another, and then its summary.

    A set is an inference loader, or what `evaluate` has scored. Results on images that a set had
    before are reported too, after those on its present ones.

    Args:
        study: The study's record.
        present: The fingerprints of the sets that have just been scored, by name.
        loaders: The config's inference loaders, by fingerprint.
    """

    def __init__(
        self,
        study: StudyRecord,
        present: Mapping[str, Collection[str]],
        loaders: Mapping[str, Any] | None = None,
    ) -> None:
        self._study, self._present, self._loaders = study, present, loaders or {}
        self._sections: dict[str, list[Section]] = {}
        self._curves: dict[str, list[Result]] = {}
        self.summary, self.ranking = Summary(study.folder), ranking_of(study)
        members = (RunFolder(study.folder_of(label)) for label in study.lengths)
        #: The names of all sets, with the `present` ones first.
        self.sets = [*dict.fromkeys([*present, *(n for m in members for n, _ in m.results())])]

    def report(self, name: str, copy: Output | None = None) -> list[Path]:
        """Write and print a set's curves and report, and return the files of its present images.

        `copy` is a folder that gets those too.
        """
        study, files = self._study, []
        found = self._compared(name)
        present = self._present.get(name) or [str(each.images.fingerprint) for each in found[:1]]
        curves = self._curves[name]
        for section in found:
            images, folder = str(section.images.fingerprint), study.folder / "results" / name
            if section is not found[0] or images not in present:
                folder /= f"{slug(section.images.title)}-{images[:12]}"
            own = [curve for curve in curves if curve.images.fingerprint == images]
            written = list(_write_curves(study, own, folder, curves))
            if images in present:
                files += written
            heading = f"{name}, {section.images.counted}"
            if len(found) > 1:
                heading += f" of {section.images.title}"
            say("\n".join(_lines(heading, section)))
            if section.baseline:
                table = tables.ablation(section, section.ablation[0].metric)
                say(f"\n{heading}: {table.title}\n{as_text(table)}")
        if found:
            loss = functools.partial(report_folder.loss, sections=found)
            out = _cleared(study.folder / "report" / name, loss, study)
            # The members' code has been run already, so the report may run it too.
            page = write_report(found, out, View(), crops=True, run_code=True)
            say(f"The report is {page}, and the curves are in {study.folder / 'results' / name}")
        if copy:
            page = write_report(found[:1], copy, View(), crops=True, run_code=True)
            for file in files:
                Output(copy.path / "results" / file.name, force=True).write(file.read_bytes())
            say(f"The report is also {page}")
        return files

    def log(self, aim: Aim | None) -> None:
        """Log the ranking, and the curves and BD-rates of all sets that have any."""
        if self.ranking:
            self.summary.add_ranking(self.ranking)
        for name in self.sets:
            with contextlib.suppress(InputError):
                self.summary.add_curves(name, self._compared(name), self._study.rate)
        self.summary.log({"sweep": self._study.sweep}, aim)

    def _compared(self, name: str) -> list[Section]:
        """Return a set's curves, compared with their anchors and baseline."""
        if name not in self._sections:
            curves = run_curves([self._study.folder], name, nested=False)
            curves = [curve for curve in curves if curve.images.loader == name]
            curves.sort(key=lambda c: c.images.fingerprint not in self._present.get(name, ()))
            self._curves[name] = [_at(curve, self._loaders) for curve in curves]
            found = sections.by_images(self._curves[name])
            for section in found:
                loader = self._loaders.get(str(section.images.fingerprint))
                _add_anchors(self._study, section, loader)
                sections.conclude(section, Rules(across_protocols=self._study.across_protocols))
            self._sections[name] = found
        return self._sections[name]


def _at(curve: Result, loaders: Mapping[str, Any]) -> Result:
    """Return a curve with the folder in which the config's loader finds its images now."""
    folder = folder_of(loaders.get(str(curve.images.fingerprint)))
    return replace(curve, images=replace(curve.images, path=str(folder))) if folder else curve


def _write_curves(
    study: StudyRecord, curves: list[Result], folder: Path, every: list[Result]
) -> Iterator[Path]:
    """Write one result file for each variant and seed. Each of `every` gets a file somewhere."""

    def loss(file: Path) -> str | None:
        singles = (curve for whole in every for curve in whole.by_seed)
        is_lost = all(extending.loss(file, curve.points, curve.protocol) for curve in singles)
        return "holds a curve that the study no longer has" if is_lost else None

    variants = {}
    for point in grid.points(study.sweep):
        variant = {key: value for key, value in point.items() if key != study.rate}
        variants[study.folder_of(grid.label(point)).name] = grid.label(variant)
    written: set[str] = set()
    for whole in curves:
        for curve in whole.by_seed:
            stem = variants[curve.runs[0].name] or "curve"
            if stem in written:  # its points are of different code or settings
                stem += f"-{len(written)}"
            written.add(stem)
            curve = replace(curve, points=(*curve.by_rate,), images=whole.images, notes=whole.notes)
            out = _cleared(folder / f"{stem}.json", loss, study)
            out.write(json_file(curve.as_json()), loss)
            yield out.path


def _cleared(path: Path, loss: Loss, study: StudyRecord) -> Output:
    """Return an output, once what it would lose has been moved into `earlier`.

    A refusal would come only after the training, and these names are not the user's choice.
    """
    if (out := Output(path)).is_at_stake and (what := loss(path)):
        kind, *rest = path.relative_to(study.folder).parts
        places = (study.folder.joinpath(kind, "earlier", str(n), *rest) for n in itertools.count(1))
        place = next(each for each in places if not os.path.lexists(each))
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)
        say(f"{path} {what}, so it has moved to {place}")
    return out


def _add_anchors(study: StudyRecord, section: Section, loader: Any) -> None:
    """Give a section its anchors, and keep a copy of those that are measured."""
    usual = medium_of(section.tests[0]).references
    items = loader and functools.partial(items_in, loader, samples=loader.medium.samples)
    for anchor in usual if study.anchors is None else study.anchors:
        before = len(section.anchors)
        try:
            sections.add(section, Named(expanded(anchor)), resources=Resources(items))
        except InputError as refusal:  # an encoder that fails must not cost the study its report
            section.notes.append(f"{anchor} is left out here: {refusal}")
        for curve in (each for each in section.anchors[before:] if each.is_anchor):
            parts = [slug(anchor), str(curve.images.fingerprint)[:12]]
            name = "-".join(filter(None, [*parts, grid.label(curve.video | curve.samples)]))
            keep_copy(curve, study.folder / "results" / "anchors" / f"{name}.json")


def _lines(heading: str, section: Section) -> Iterator[str]:
    if section.comparisons:
        yield f"\n{heading}: BD-rates by pchip (below 0 saves bits)"
    for each in section.comparisons:
        if isinstance(found := each.outcome, BdRate):
            found = f"{found.rate:+.2f}% over {extent_of(found, each.metric)}"
        metric = Measure(each.metric).title
        yield f"  {each.test.label} against {each.anchor.label}, {metric}: {found}"
