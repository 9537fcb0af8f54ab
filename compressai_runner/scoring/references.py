"""Measures a standard codec on the same images or clips as another result, and keeps the curve."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard.registry import Source, standard_codecs
from compressai_runner.curves.measures import standard_name
from compressai_runner.curves.result import Result
from compressai_runner.curves.result_file import read_result
from compressai_runner.curves.tuning import source_of
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.item import Item
from compressai_runner.media.kinds import medium_of
from compressai_runner.media.medium import Medium
from compressai_runner.media.samples import RGB8
from compressai_runner.scoring.scorer import Scorer
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_json

# Wider and denser than these codecs' usual settings, to reach the low rates of early training.
USUAL_REFERENCES = {
    "jpeg": "1,3,5,7,10,15,25,40,60,80,90,97",
    "webp": "0,5,20,50,80,95",
    "x264": "17,22,27,32,37,42,47,51",
    "x265": "17,22,27,32,37,42,47,51",
}
# Scans are often mostly background, and so shrink further than photos.
_FOR_IMAGERY = {"jpeg2000": "1000,400,200,100,50,25,12,6,3"}


def reference_codecs(source: str, medium: Medium = IMAGES) -> list[Codec]:
    """Build the rate points of a reference, such as `jpeg`, `x264:tune=psnr` or `mine:1,2,3`."""
    parts = Source.split(source)
    usual = USUAL_REFERENCES if medium.samples == RGB8 else _FOR_IMAGERY
    if not parts.numbers and (settings := usual.get(parts.word.lower())):
        source = str(parts._replace(numbers=settings))
    return standard_codecs(source)


def reference_curve(
    source: str,
    like: Result,
    items: Iterable[Item],
    metrics: Sequence[str],
    file: Path | None,
    known: Result | None = None,
    device: torch.device | None = None,
) -> Result:
    """Return a standard codec's curve on the data of `like`, measuring it only if none is kept.

    A kept curve counts only if it has the same settings and tuning as `source` means now.

    Args:
        source: The codec, with or without settings.
        like: The result whose data and options the curve must share.
        items: That data. It is read only if the curve is measured.
        metrics: The metrics that the curve must have.
        file: Where the curve is kept, if anywhere.
        known: The curve that an earlier call returned.
        device: Where the networks of perceptual metrics run.
    """
    known = known or (read_result(file) if file and file.exists() else None)
    codecs = reference_codecs(source, medium := medium_of(like))
    if known and known.is_measured_like(like) and is_of(known, codecs, metrics):
        return known
    if codecs[0].medium.noun != medium.noun:
        raise InputError(f"it does not code {medium.kind}.")
    scorer = Scorer(codecs, metrics, device, **medium.options)
    for item in items:
        scorer.add(item)
    folder = Path(like.images.path) if like.images.path else None
    curve = scorer.result(codecs[0].origin["label"], folder)
    if not curve.is_measured_like(like):
        raise InputError("the loader gives other images each time it is read.")
    if file:
        write_json(file, curve.as_json())
    return curve


def is_of(curve: Result, codecs: Sequence[Codec], metrics: Sequence[str]) -> bool:
    """Return whether a kept curve has these metrics, and one point for each of these codecs.

    An outside encoder's `digest` changes with its programs and its template, unlike its source.
    """
    kept = {(source_of(p.settings), str(p.settings.get("digest"))) for p in curve.points}
    wanted = {(codec.origin["source"], str(codec.describe().get("digest"))) for codec in codecs}
    measured = {*map(standard_name, (*curve.points[0].rows[0], *curve.networks))}
    return kept == wanted and measured >= {*map(standard_name, metrics)}
