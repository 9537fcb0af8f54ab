"""Ends a sweep: joins the members' results into curves, and reports them with their BD-rates."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compressai_runner.config.loading import located
from compressai_runner.config.recording import recorded
from compressai_runner.curves.bdrate import BdRate
from compressai_runner.curves.image_sets import OtherImages
from compressai_runner.curves.interpolation import Rules
from compressai_runner.curves.measures import Measure
from compressai_runner.curves.named import bare_anchor, called, read_curves
from compressai_runner.curves.result import Result
from compressai_runner.curves.result_file import read_result
from compressai_runner.data.loaders import folder_of, items_in
from compressai_runner.media.kinds import medium_of
from compressai_runner.reports import tables
from compressai_runner.reports.anchoring import Named, is_codec
from compressai_runner.reports.report import write_report
from compressai_runner.reports.sections import Section, build_sections
from compressai_runner.reports.view import View
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.references import USUAL_REFERENCES, reference_codecs, reference_curve
from compressai_runner.study import grid
from compressai_runner.study.member import Member
from compressai_runner.study.plan import Study
from compressai_runner.study.summary import log_summary
from compressai_runner.study.table import as_text
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import slug, write_json


def check_anchors(study: Study) -> None:
    """Raise `InputError` for an entry of `study.anchors` that names no usable codec or curve."""
    for name in study.settings.anchors:
        with located(study.origins), blaming(key="study.anchors"):
            reference_codecs(name) if _is_measured(name) else Named(name)


def conclude(study: Study, members: list[Member], loaders: dict[str, Any]) -> dict[str, list[Path]]:
    """Write the members' curves and reports, and return the result files by loader's name.

    `loaders` holds an inference loader for each fingerprint.
    """
    results, sections = {}, {}
    for name in dict.fromkeys(name for member in members for name in member.images):
        scored = [member for member in members if name in member.images]
        results[name] = files = list(_write_curves(study, name, scored, loaders))
        curves = read_curves(files)
        anchors = list(dict.fromkeys(_anchors(study, curves, loaders)))
        sections[name] = build_sections(files, anchors, Rules(), baseline=_baseline(study, curves))
        say("\n".join(line for each in sections[name] for line in _lines(name, each)))
        # The sweep has imported the config's code already, so the report may too.
        out = study.folder / "report" / name
        say(f"The report is {write_report(sections[name], out, View(), crops=True, run_code=True)}")
    if sections:
        log_summary(study, sections)
    elif members:
        say("There are no curves, since no member was scored on an `infer` loader.")
    for name, section in ((name, each) for name, found in sections.items() for each in found):
        if section.baseline:
            table = tables.ablation(section, section.ablation[0].metric)
            say(f"\n{name}, {section.images.counted}: {table.title}\n{as_text(table)}")
    return results


def _name(study: Study, variant: grid.Values) -> str:
    """Name a curve. Its seed comes last, where the mean over the seeds drops it."""
    own = grid.describe({key: value for key, value in variant.items() if key != "seed"})
    return (own or study.name) + (f", seed={variant['seed']}" if "seed" in variant else "")


def _baseline(study: Study, curves: list[Result]) -> str | None:
    """Return the name of the baseline's fullest curve. A failed member may have split its seeds."""
    name = _name(study, study.baseline)
    own = called(curves, name) or [c for c in curves if c.name.startswith(f"{name}, seed=")]
    if not own:
        warn(f"the baseline {name} has no result, so the first variant takes its place")
    return max(own, key=lambda curve: len(curve.points)).name if own else None


def _write_curves(
    study: Study, loader: str, members: list[Member], loaders: dict[str, Any]
) -> Iterator[Path]:
    """Join the members of each variant and seed into one result file."""
    variants = defaultdict(list)
    for member in members:
        variants[grid.label(member.variant)].append(member)
    for label, group in variants.items():
        name = _name(study, group[0].variant)
        if len({member.images[loader] for member in group}) > 1:
            raise InputError(f"the points of {name} are scored on different images in {loader}.")
        results = [read_result(member.folder.result(loader)) for member in group]
        if not all(result.is_measured_like(results[0]) for result in results):
            raise InputError(f"the points of {name} differ in their settings for video.")
        points = [
            point.of_run(
                member.folder.path.absolute(),
                recorded(member.config.data, member.config._references),
            )
            for member, result in zip(group, results, strict=True)
            for point in result.points
        ]
        folder = folder_of(loaders[group[0].images[loader]])
        file = study.folder / "results" / loader / f"{label or 'curve'}.json"
        write_json(file, Result.measured(name, points, results[-1].protocol, folder).as_json())
        yield file


def _anchors(study: Study, curves: list[Result], loaders: dict[str, Any]) -> Iterator[str | Path]:
    chosen = "anchors" in study.settings.model_fields_set
    for name in study.settings.anchors if chosen else medium_of(curves[0]).references:
        if _is_measured(name):
            try:
                yield from (_measured(study, name, curve, loaders) for curve in curves)
            except InputError as refusal:
                warn(f"{name} is left out: {refusal}")
            continue
        try:
            Named(name).on_each(curves)
            yield name
        except OtherImages as refusal:  # `vtm` may be meant for Kodak alone
            warn(f"{name} is left out: {refusal}")


def _is_measured(anchor: str) -> bool:
    """Return whether an anchor is a codec to run. Plain `jpeg2000` is the published curve."""
    return anchor.lower() in USUAL_REFERENCES or (is_codec(anchor) and not bare_anchor(anchor))


def _measured(study: Study, source: str, like: Result, loaders: dict[str, Any]) -> Path:
    """Measure a codec on the images of `like`, unless that is done, and return the result file."""
    images = str(like.images.fingerprint)
    name = "-".join(
        filter(None, [slug(source), images[:12], grid.label(like.video | like.samples)])
    )
    file, loader = study.folder / "results" / "anchors" / f"{name}.json", loaders[images]
    if not file.exists():
        say(f"Measuring {source} on {loader.description}.")
    items = items_in(loader, samples=loader.medium.samples)
    reference_curve(source, like, items, METRICS.chosen([*METRICS, *like.networks]), file)
    return file


def _lines(loader: str, section: Section) -> Iterator[str]:
    if section.comparisons:
        yield f"\n{loader}, {section.images.counted}: BD-rates by pchip (below 0 saves bits)"
    for each in section.comparisons:
        measure, found = Measure(each.metric), each.outcome
        if isinstance(found, BdRate):
            (low, high), unit = found.interval, f" {found.unit}".rstrip()
            spec = f".{measure.decimals}f"
            over = f"over {low:{spec}} to {high:{spec}}{unit}, from {found.points[1]} points"
            found = f"{found.rate:+.2f}% {over}"
        yield f"  {each.test.label} against {each.anchor.label}, {measure.title}: {found}"
