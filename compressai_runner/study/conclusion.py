"""The end of a sweep: the members' results as curves, their BD-rates, and the report."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compressai_runner.config.loading import located
from compressai_runner.curves.bdrate import BdRate
from compressai_runner.curves.named import candidates, choose, read_curves
from compressai_runner.curves.result import in_decibels, metric_title
from compressai_runner.curves.result_file import Result, read_result
from compressai_runner.curves.sets import OtherImages
from compressai_runner.data.loaders import folder_of, subjects_in
from compressai_runner.reports.report import report
from compressai_runner.reports.sections import Section, build_sections
from compressai_runner.scoring.references import REFERENCES, reference_curve, references_for
from compressai_runner.scoring.results import Point, build_result
from compressai_runner.study import grid
from compressai_runner.study.member import Member
from compressai_runner.study.plan import Study
from compressai_runner.study.summary import log_summary
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_json
from compressai_runner.support.secrets import redact_tree


def check_anchors(study: Study) -> None:
    for name in study.settings.anchors:
        with located(study.origins):
            try:
                if name.lower() not in REFERENCES:
                    candidates(name)
            except InputError as error:
                raise InputError(str(error), "study.anchors") from None


def conclude(study: Study, members: list[Member], loaders: dict[str, Any]) -> dict[str, list[Path]]:
    """`loaders` gives the images for each fingerprint. Returns the result files by loader."""
    results, sections = {}, {}
    for name in dict.fromkeys(name for member in members for name in member.images):
        scored = [member for member in members if name in member.images]
        results[name] = files = list(_write_curves(study, name, scored, loaders))
        anchors = list(dict.fromkeys(_anchors(study, files, loaders)))
        sections[name] = build_sections(files, anchors, "pchip")
        say("\n".join(line for each in sections[name] for line in _lines(name, each)))
        # The config has had its code run already.
        page = report(files, anchors, study.folder / "report" / name, run_code=True)
        say(f"The report is {page}")
    if sections:
        log_summary(study, sections)
    elif members:
        say("There are no curves, since no member was scored on an `infer` loader.")
    return results


def _write_curves(
    study: Study, loader: str, members: list[Member], loaders: dict[str, Any]
) -> Iterator[Path]:
    variants = defaultdict(list)
    for member in members:
        variants[grid.label(member.variant)].append(member)
    for label, group in variants.items():
        name = grid.describe(group[0].variant) or study.name
        if len({member.images[loader] for member in group}) > 1:
            raise InputError(f"the points of {name} are scored on different images in {loader}.")
        points = [point for member in group for point in _points(member, loader)]
        if len({str(point.settings.get("video")) for point in points}) > 1:
            raise InputError(f"the points of {name} differ in their settings for video.")
        file = study.folder / "results" / loader / f"{label or 'curve'}.json"
        write_json(file, build_result(name, points, folder_of(loaders[group[0].images[loader]])))
        yield file


def _points(member: Member, loader: str) -> list[Point]:
    result = read_result(member.folder.result(loader))
    run, config = member.folder.path.absolute(), redact_tree(member.config.data)
    points = []
    for settings in result["points"]:
        source = f"{run}:{settings['level']}" if "level" in settings else str(run)
        points.append(Point(settings | {"source": source, "config": config}, []))
    for row in result["images"]:
        points[row.pop("point")].rows.append(row)
    return points


def _anchors(study: Study, files: list[Path], loaders: dict[str, Any]) -> Iterator[str | Path]:
    curves, results = read_curves(files), [read_result(file) for file in files]
    chosen = "anchors" in study.settings.model_fields_set
    for name in study.settings.anchors if chosen else references_for(results[0]):
        if codec := REFERENCES.get(name.lower()):
            try:
                yield from (_measured(study, codec, result, loaders) for result in results)
            except InputError as refusal:
                warn(f"{name} is left out: {refusal}")
            continue
        among, refusals = candidates(name), []
        for curve in curves:
            try:
                choose(name, among, curve)
            except OtherImages as refusal:
                refusals.append(refusal)
        if len(refusals) < len(curves):
            yield name
        else:  # `vtm` may be meant for Kodak alone
            warn(f"{name} is left out: {refusals[0]}")


def _measured(study: Study, codec: str, like: Result, loaders: dict[str, Any]) -> Path:
    """The codec's curve on the very images of `like`, and with its settings, measured once."""
    fingerprint, video = like["data"]["fingerprint"], like["protocol"].get("video")
    name = "-".join([codec.lower(), fingerprint[:12], *([grid.label(video)] if video else [])])
    file, loader = study.folder / "results" / "anchors" / f"{name}.json", loaders[fingerprint]
    if not file.exists():
        say(f"Measuring {codec} on {loader.description}.")
        curve = reference_curve(codec, subjects_in(loader), ["psnr-rgb", "ms-ssim-rgb"], like)
        curve["data"] |= {"path": str(root)} if (root := folder_of(loader)) else {}
        write_json(file, curve)
    return file


def _lines(loader: str, section: Section) -> Iterator[str]:
    if section.comparisons:
        yield f"\n{loader}, {section.images.counted}: BD-rates by pchip (below 0 saves bits)"
    for each in section.comparisons:
        metric, found = metric_title(each.metric), each.outcome
        if isinstance(found, BdRate):
            (low, high), unit = found.interval, " dB" * in_decibels(each.metric)
            over = f"over {low:.2f} to {high:.2f}{unit}, from {found.points[1]} points"
            found = f"{found.rate:+.2f}% {over}"
        yield f"  {each.test.label} against {each.anchor.label}, {metric}: {found}"
