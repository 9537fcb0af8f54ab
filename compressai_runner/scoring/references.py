"""Standard codecs' curves on the user's own images or clips, and how a point compares."""

import math
from collections.abc import Iterable, Sequence

from scipy.interpolate import PchipInterpolator

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard.pillow import PillowCodec
from compressai_runner.codecs.standard.x26x import DECODERS, MAX_CRF, USUAL_CRFS, X26xCodec
from compressai_runner.codecs.video import VideoSettings
from compressai_runner.curves.result_file import Result
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.images.picture import Picture
from compressai_runner.scoring.evaluator import Evaluator
from compressai_runner.scoring.results import Point, build_result
from compressai_runner.support.errors import InputError

_QUALITIES = {
    "JPEG": (1, 3, 5, 7, 10, 15, 25, 40, 60, 80, 90, 97),
    "WebP": (0, 5, 20, 50, 80, 95),
}
#: Their names, by what a user types.
REFERENCES = {name.lower(): name for name in (*_QUALITIES, *DECODERS)}


def references_for(result: Result) -> list[str]:
    """Those that are measured unasked. x265 is too slow to hold up training for."""
    return ["x264"] if "video" in result["protocol"] else list(_QUALITIES)


def reference_curve(
    name: str, subjects: Iterable[Picture | Clip], metrics: Sequence[str], like: Result
) -> Result:
    """Clips are coded with the settings of `like`."""
    evaluators = [Evaluator(codec, metrics) for codec in _codecs(name, like)]
    points = [Point(each.codec.describe() | dict(each.codec.origin), []) for each in evaluators]
    for subject in subjects:
        for evaluator, point in zip(evaluators, points, strict=True):
            point.rows.append(evaluator.score(subject)[0])
    return build_result(name, points)


def _codecs(name: str, like: Result) -> list[Codec]:
    video = like["protocol"].get("video")
    if bool(video) != (name in DECODERS):
        raise InputError(f"it does not code {'video' if video else 'images'}.")
    if not video:
        return [PillowCodec(name, quality) for quality in _QUALITIES[name]]
    return [X26xCodec(name, crf, VideoSettings(**video)) for crf in (*USUAL_CRFS, MAX_CRF)]


def is_reference_for(curve: Result, result: Result) -> bool:
    own, other = ((r["data"]["fingerprint"], r["protocol"].get("video")) for r in (curve, result))
    return own == other


def rate_at(curve: Result, psnr: float) -> float | None:
    """The curve's bpp at a mean PSNR, by PCHIP on the log of the rate. None outside the curve."""
    pairs = zip(curve["results"]["psnr-rgb"], curve["results"]["bpp"], strict=True)
    rates = dict(sorted(pairs, key=lambda pair: (pair[0], -pair[1])))  # the lowest at each PSNR
    if len(rates) < 2 or not min(rates) <= psnr <= max(rates):
        return None
    return math.exp(PchipInterpolator(list(rates), [math.log(r) for r in rates.values()])(psnr))
