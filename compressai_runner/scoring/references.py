"""Says which rate points a standard codec has as an anchor, and whether a kept curve has them."""

import hashlib
from collections.abc import Sequence

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard.outside_video import for_clips
from compressai_runner.codecs.standard.registry import Source, standard_codecs
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.tuning import source_of
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium
from compressai_runner.media.samples import RGB8

# Wider and denser than these codecs' usual settings, to reach the low rates of early training.
_FOR_PHOTOS = {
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
    usual = _FOR_PHOTOS if medium.samples == RGB8 else _FOR_IMAGERY
    if not parts.numbers and (settings := usual.get(parts.word.lower())):
        source = str(parts._replace(numbers=settings))
    codecs = standard_codecs(source)
    return for_clips(codecs) if medium.noun == "clip" else codecs


def identity_of(codec: Codec) -> str | None:
    """Return a digest of the codec's `identity`, for its point to record."""
    identity = codec.identity()
    return None if identity is None else hashlib.sha256(identity.encode()).hexdigest()[:16]


def is_of(curve: Result, codecs: Sequence[Codec]) -> bool:
    """Return whether a kept curve has one point for each of these codecs.

    An outside encoder's `digest` changes with its programs and its template, unlike its source.
    """
    kept = {(source_of(p.settings), str(p.settings.get("digest"))) for p in curve.points}
    return kept == {(c.origin["source"], str(c.describe().get("digest"))) for c in codecs}


def is_unchanged(curve: Result, codecs: Sequence[Codec]) -> bool:
    """Return whether these codecs would give a kept curve again. One without `identity` may not."""
    identities = {*map(identity_of, codecs)}
    recorded = {p.settings["identity"] for p in curve.points if "identity" in p.settings}
    return None not in identities and recorded <= identities
