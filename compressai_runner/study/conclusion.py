"""Ends a sweep: reports the study's curves and BD-rates, as `report` of its folder would."""

import functools
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.config import grid
from compressai_runner.config.loading import located
from compressai_runner.curves.compare.bdrate import BdRate
from compressai_runner.curves.compare.interpolation import Rules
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
from compressai_runner.study.plan import Study
from compressai_runner.study.summary import log_summary, quality_range
from compressai_runner.study.table import as_text
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import json_file, slug
from compressai_runner.support.outputs import Loss, Output


def named_anchors(study: Study) -> list[Named] | None:
    """Check `study.anchors`, and return them. None leaves the choice to each set's medium."""
    if "anchors" not in study.settings.model_fields_set:
        return None
    with located(study.origins), blaming(key="study.anchors"):
        anchors = [Named(name) for name in study.settings.anchors]
        for anchor in anchors:
            if anchor.is_codec:
                reference_codecs(str(anchor.name))
    return anchors


def conclude(
    study: Study, anchors: list[Named] | None, loaders: dict[str, Any]
) -> dict[str, list[Path]]:
    """Write the study's curves and reports, and return the result files by loader's name.

    `loaders` holds the config's inference loaders, by their images' fingerprint. Results on images
    that a loader had before are reported too, after those on its present ones.
    """
    names = dict.fromkeys(name for member in study.members for name in member.images)
    if not names:
        say("There are no curves, since no member was scored on an `infer` loader.")
        return {}
    results: dict[str, list[Path]] = {}
    found: dict[str, list[Section]] = {}
    ablations = []
    for name in names:
        found[name], results[name] = _sections(study, name, anchors, loaders)
        for section in found[name]:
            heading = f"{name}, {section.images.counted}"
            if len(found[name]) > 1:
                heading += f" of {section.images.title}"
            say("\n".join(_lines(heading, section)))
            if section.baseline:
                table = tables.ablation(section, section.ablation[0].metric)
                ablations.append(f"\n{heading}: {table.title}\n{as_text(table)}")
        if found[name]:
            # The sweep has imported the config's code already, so the report may too.
            loss = functools.partial(report_folder.loss, sections=found[name])
            out = _cleared(study.folder / "report" / name, loss, study)
            page = write_report(found[name], out, View(), crops=True, run_code=True)
            say(f"The report is {page}")
    log_summary(study, found)
    for text in ablations:
        say(text)
    return results


def _sections(
    study: Study, name: str, anchors: list[Named] | None, loaders: dict[str, Any]
) -> tuple[list[Section], list[Path]]:
    """Compare one loader's curves. Return them, and the result files of its present images."""
    present, files = {member.images.get(name) for member in study.members}, []
    curves = run_curves([study.folder], name, nested=False)
    curves = [curve for curve in curves if curve.images.loader == name]
    curves.sort(key=lambda curve: curve.images.fingerprint not in present)
    found = sections.by_images([_at(curve, loaders) for curve in curves])
    for section in found:
        images, folder = str(section.images.fingerprint), study.folder / "results" / name
        if section is not found[0] or images not in present:
            folder /= f"{slug(section.images.title)}-{images[:12]}"
        written = list(_write_curves(study, section, folder, curves))
        if images in present:
            files += written
        _add_anchors(study, section, anchors, loaders.get(images))
        sections.conclude(section, Rules())
    return found, files


def _at(curve: Result, loaders: dict[str, Any]) -> Result:
    """Return a curve with the folder in which the config's loader finds its images now."""
    folder = folder_of(loaders.get(str(curve.images.fingerprint)))
    return replace(curve, images=replace(curve.images, path=str(folder))) if folder else curve


def _write_curves(
    study: Study, section: Section, folder: Path, every: list[Result]
) -> Iterator[Path]:
    """Write one result file for each variant and seed. Each of `every` gets a file somewhere."""

    def loss(file: Path) -> str | None:
        singles = (curve for whole in every for curve in whole.by_seed)
        is_lost = all(extending.loss(file, curve.points, curve.protocol) for curve in singles)
        return "holds a curve that the study no longer has" if is_lost else None

    variants = {member.label: grid.label(member.variant) for member in study.members}
    written: set[str] = set()
    for whole in section.tests:
        for curve in whole.by_seed:
            stem = variants[curve.runs[0].name] or "curve"
            if stem in written:  # its points are of different code or settings
                stem += f"-{len(written)}"
            written.add(stem)
            curve = replace(curve, points=(*curve.by_rate,), images=whole.images, notes=whole.notes)
            out = _cleared(folder / f"{stem}.json", loss, study)
            out.write(json_file(curve.as_json()), loss)
            yield out.path


def _cleared(path: Path, loss: Loss, study: Study) -> Output:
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


def _add_anchors(study: Study, section: Section, anchors: list[Named] | None, loader: Any) -> None:
    """Give a section its anchors, and keep a copy of those that are measured."""
    if anchors is None:
        anchors = [*map(Named, medium_of(section.tests[0]).references)]
    items = loader and functools.partial(items_in, loader, samples=loader.medium.samples)
    for named in anchors:
        before = len(section.anchors)
        try:
            sections.add(section, named, resources=Resources(items))
        except InputError as refusal:  # an encoder that fails must not cost the study its report
            section.notes.append(f"{named.name} is left out here: {refusal}")
        for curve in (each for each in section.anchors[before:] if each.is_anchor):
            parts = [slug(str(named.name)), str(curve.images.fingerprint)[:12]]
            name = "-".join(filter(None, [*parts, grid.label(curve.video | curve.samples)]))
            keep_copy(curve, study.folder / "results" / "anchors" / f"{name}.json")


def _lines(heading: str, section: Section) -> Iterator[str]:
    if section.comparisons:
        yield f"\n{heading}: BD-rates by pchip (below 0 saves bits)"
    for each in section.comparisons:
        if isinstance(found := each.outcome, BdRate):
            over = quality_range(found, each.metric)
            found = f"{found.rate:+.2f}% over {over}, from {found.points[1]} points"
        metric = Measure(each.metric).title
        yield f"  {each.test.label} against {each.anchor.label}, {metric}: {found}"
