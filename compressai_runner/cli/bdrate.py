"""Compare two rate-distortion curves by BD-rate."""

import argparse

from compressai_runner.cli._options import add_shared
from compressai_runner.support.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    curve = "a result file, a folder of runs, or a published curve such as vtm or vtm@tecnick"
    parser.add_argument("anchor", metavar="ANCHOR", nargs="?", help=curve)
    parser.add_argument("test", metavar="TEST", nargs="?", help="the same")
    parser.add_argument("--metric", default="psnr-rgb", help="psnr-rgb (default), ms-ssim-rgb, ...")
    add_shared(parser, "--method")
    parser.add_argument("--list", action="store_true", help="list the published anchors")


def run(arguments: argparse.Namespace) -> None:
    if arguments.list:
        return _list()
    if arguments.test is None:
        raise InputError("name two curves, as in `bdrate vtm mine.json`.")
    from compressai_runner.curves.bdrate import bd_rate
    from compressai_runner.curves.measures import Measure

    found = bd_rate(arguments.anchor, arguments.test, arguments.metric, arguments.method)
    title, unit = Measure(found.metric).title, f" {found.unit}".rstrip()
    sides = zip(("Anchor", "Test"), found.names, found.points, found.counted, strict=True)
    lines = [(side, f"{name}, {n} points; rate: {rate}") for side, name, n, rate in sides]
    lines.append(("Images", found.images))
    low, high = found.interval
    lines.append(("Method", f"{found.method}, over {title} from {low:.4g} to {high:.4g}{unit}"))
    lines += [("Note", note) for note in found.notes]
    if found.per_image_mean is not None:
        text = f"mean {found.per_image_mean:+.2f}% over {len(found.per_image)} images"
        if found.confidence:
            text += "; 95% bootstrap interval {:+.2f}% to {:+.2f}%".format(*found.confidence)
        lines.append(("Per image", text))
    if found.quality is not None:
        lines.append((f"BD-{title}", f"{found.quality:+.4f}{unit}"))
    estimated = any("estimate" in counted for counted in found.counted)
    lines.append(("BD-rate", f"{found.rate:+.4f}%" + " (estimate)" * estimated))
    for name, text in lines:
        print(f"{name:10}  {text}")


def _list() -> None:
    from compressai_runner.curves.anchors import anchor_names, anchors_called

    for name in anchor_names():
        for curve in anchors_called(name):
            print(f"{f'{name}@{curve.images.standard}':36}  {curve.rate:8}  {curve.origin}")
