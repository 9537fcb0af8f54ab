"""Standard codecs' curves on the user's own images or clips, and how a point compares."""

import math
from collections.abc import Iterable, Sequence

from scipy.interpolate import PchipInterpolator

from compressai_runner.codecs.classical import PillowCodec
from compressai_runner.codecs.video import VideoSettings
from compressai_runner.codecs.x26x import MAX_CRF, USUAL_CRFS, X26xCodec
from compressai_runner.data.clips import Clip
from compressai_runner.data.reading import Picture
from compressai_runner.evaluation.evaluator import Evaluator
from compressai_runner.evaluation.results import Point, Result, build_result

QUALITIES = {
    "JPEG": (1, 3, 5, 7, 10, 15, 25, 40, 60, 80, 90, 97),
    "WebP": (0, 5, 20, 50, 80, 95),
}


def reference_curve(name: str, pictures: Iterable[Picture], metrics: Sequence[str]) -> Result:
    evaluators = [Evaluator(PillowCodec(name, quality), metrics) for quality in QUALITIES[name]]
    points = [Point(evaluator.codec.describe(), []) for evaluator in evaluators]
    for picture in pictures:
        for evaluator, point in zip(evaluators, points, strict=True):
            point.rows.append(evaluator.score(picture)[0])
    return build_result(name, points)


def references_for(result: Result) -> list[str]:
    """x265 is left to `evaluate`: it is too slow to hold up training for."""
    return ["x264"] if "video" in result["protocol"] else list(QUALITIES)


def video_curve(name: str, clips: Sequence[Clip], result: Result, metrics: Sequence[str]) -> Result:
    """With the settings of `result`."""
    points = []
    for crf in (*USUAL_CRFS, MAX_CRF):
        codec = X26xCodec(name, crf)
        codec.settings = VideoSettings(**result["protocol"]["video"])
        for clip in clips:
            codec.check_form(clip.form)
        evaluator = Evaluator(codec, metrics)
        settings = codec.describe() | {"source": codec.origin["source"]}
        points.append(Point(settings, [evaluator.score(clip)[0] for clip in clips]))
    return build_result(name, points)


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
