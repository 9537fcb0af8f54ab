"""Compare two rate-distortion curves by BD-rate."""

import argparse
from collections.abc import Iterator
from typing import Any

from compressai_runner.cli._options import add_shared, after_imports
from compressai_runner.curves.result.measures import Measure
from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    curve = "a result file, a table, runs, a published curve such as vtm, or a codec such as hevc"
    parser.add_argument("anchor", metavar="ANCHOR", nargs="?", help=curve)
    parser.add_argument("test", metavar="TEST", nargs="?", help="the same")
    parser.add_argument("--metric", default="psnr-rgb", help="psnr-rgb (default), ms-ssim-rgb, ...")
    add_shared(parser, "--method", "--columns", "--rising-part", "--across-protocols", "--import")
    parser.add_argument("--list", action="store_true", help="list the published anchors")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list:
        return _list()
    if arguments.test is None:
        raise InputError("name two curves, as in `bdrate vtm mine.json`.")
    from compressai_runner.curves.compare.bdrate import BdRate
    from compressai_runner.curves.compare.interpolation import Rules
    from compressai_runner.curves.read.headings import Columns
    from compressai_runner.reports.comparing import compare_named

    rules = Rules.checked(arguments.method, arguments.rising_part, arguments.across_protocols)
    after_imports(arguments)
    columns = Columns(arguments.columns)
    found = compare_named(arguments.anchor, arguments.test, arguments.metric, rules, columns)
    sides = zip(("Anchor", "Test"), found.names, found.points, found.counted, strict=True)
    lines = [(side, f"{name}, {plural(n, 'point')}; rate: {rate}") for side, name, n, rate in sides]
    lines.append(("Images", found.images))
    lines += _bd_rate(found) if isinstance(found, BdRate) else _gap(found)
    mark = " (estimate)" if any("estimate" in counted for counted in found.counted) else ""
    print("\n".join(f"{name:10}  {text}" for name, text in lines) + mark)


def _bd_rate(found: Any) -> Iterator[tuple[str, str]]:
    from compressai_runner.curves.compare.bdrate import verdict

    title, unit = Measure(found.metric).title, f" {found.unit}".rstrip()
    low, high = found.interval
    yield "Method", f"{found.method}, over {title} from {low:.4g} to {high:.4g}{unit}"
    if max(found.seeds) > 1:
        yield "Seeds", "{} of the anchor, and {} of the test".format(*found.seeds)
    yield from (("Note", note) for note in found.notes)
    if found.per_image_mean is not None:
        text = f"mean {found.per_image_mean:+.2f}% over {len(found.per_image)} images"
        if found.confidence:
            text += "; 95% interval {:+.2f}% to {:+.2f}%".format(*found.confidence)
        yield "Per image", text
    if found.quality is not None:
        yield f"BD-{title}", f"{found.quality:+.4f}{unit}"
    if found.rate_interval:
        text = "{:+.2f}% to {:+.2f}% (95%, over {})".format(
            *found.rate_interval, found.rate_interval_over
        )
        yield "Interval", f"{text}; {verdict(found)}" if max(found.seeds) > 1 else text
    yield "BD-rate", f"{found.rate:+.4f}%"


def _gap(found: Any) -> Iterator[tuple[str, str]]:
    at = f"{Measure(found.metric).title} of {found.at:.4g} {found.unit}".rstrip()
    yield "Method", f"one point against the other curve, by pchip, at its {at}"
    yield from (("Note", note) for note in found.notes)
    yield "Rate gap", f"{found.rate:+.4f}%"


def _list() -> None:
    from compressai_runner.curves.anchors import anchor_names, anchors_called

    for name in anchor_names():
        for curve in anchors_called(name):
            print(f"{f'{name}@{curve.images.standard}':36}  {curve.rate:8}  {curve.origin}")
