"""Checks that two curves were measured alike, so that their figures can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any

from compressai_runner.curves.result.exact import check_same_pictures
from compressai_runner.curves.result.measures import Measure, NoBdRate
from compressai_runner.curves.result.protocol import KEYS, differences
from compressai_runner.curves.result.result import Result
from compressai_runner.curves.result.tuning import caveats, check_tuned_for_psnr
from compressai_runner.support.errors import InputError


def described_colours(curve: Result) -> str:
    """Return a curve's colour conversion as text."""
    own = {key: "each clip's own" for key, value in curve.video.items() if value == "auto"}
    return "{}, {} range".format(*map((curve.video | own).get, ("matrix", "colour_range")))


def check_settings(a: Result, b: Result, across_protocols: bool) -> list[str]:
    """Raise InputError if the curves' peaks, colour conversions or protocols differ.

    The peak shifts every PSNR, and the conversion changes a clip's RGB original. Only protocols may
    differ on request, which `remarks` then states. Return notes on what a curve does not state.
    """
    if a.samples != b.samples:
        return _check_samples(a, b)
    if not (a.video and b.video):
        silent = [curve.name for curve in (a, b) if not curve.video and (a.video or b.video)]
        return [f"{name} does not state its colour matrix or intra period." for name in silent]
    colours = described_colours(a), described_colours(b)
    if colours[0] != colours[1]:
        raise InputError(
            f"{a.name} was measured with the colour matrix {colours[0]}, and {b.name} with "
            f"{colours[1]}. Evaluate both with the same --matrix and --colour-range."
        )
    for key in ("colour_range", "matrix"):
        if a.video.get(key) == "auto" and _of_clips(a, key) != _of_clips(b, key):
            raise InputError(
                f"the clips of {a.name} stated another {key} than those of {b.name}. Evaluate "
                f"both on the same files, or with the same --{key.replace('_', '-')}."
            )
    if not across_protocols and (unlike := differences([a, b])):
        flags = " and ".join(f"--{KEYS[part].replace('_', '-')}" for part in unlike)
        raise InputError(
            f"these protocols differ: {'; '.join(unlike.values())}. Evaluate both with the same "
            f"{flags}. To compare them as they are, add --across-protocols or, in a study, "
            "study.across_protocols=true."
        )
    return []


def check_measure(curves: Sequence[Result], measure: Measure) -> list[str]:
    """Raise NoBdRate if a comparison in this measure would mislead, and return its caveats."""
    if measure.name.startswith("psnr"):
        notes = _check_psnr(curves, measure)
    else:
        notes = _check_networks(curves, measure)
    rows = (curves[1].points[0].by_image or curves[0].points[0].by_image).values()
    if 0 < (count := sum(measure.name in row for row in rows)) < len(rows):
        notes.append(
            f"{measure.title} is the mean of only {count} of the {len(rows)} "
            f"{curves[1].images.noun}s, but the rate is of all."
        )
    return notes


def _check_psnr(curves: Sequence[Result], measure: Measure) -> list[str]:
    notes = []
    for curve in curves:
        check_tuned_for_psnr(curve.name, curve.points[0].settings)
        notes += caveats(curve.name, curve.points[0].settings, curve.published)
        if measure.name == "psnr-yuv" and not curve.has("psnr-u") and curve.is_foreign:
            notes.append(
                f"{curve.name} does not say how its YUV PSNR weights the planes. For JVET's 6:1:1, "
                "add --columns psnr-yuv=psnr-yuv-611, and compare in psnr-yuv-611."
            )
    check_same_pictures(curves, measure)
    return notes


def _check_networks(curves: Sequence[Result], measure: Measure) -> list[str]:
    """Raise NoBdRate if a perceptual metric came from different weights, and return its caveats."""
    stated = {c.name: c.networks[measure.name] for c in curves if measure.name in c.networks}
    # The same file may have two names, so only the hash at the end counts.
    if len({each["weights"].rpartition(" ")[2] for each in stated.values()}) > 1:
        sources = ", and ".join(f"{name} from {each['weights']}" for name, each in stated.items())
        raise NoBdRate(f"{measure.title} is of {sources}. Evaluate both with the same weights.")
    silent = [curve.name for curve in curves if stated and curve.name not in stated]
    notes = [f"{name} does not state the network of its {measure.title}." for name in silent]
    facts = next(iter(stated.values()), {})
    # LPIPS with VGG is usual enough to need a word only beside somebody else's figures.
    return notes + caveats_of(facts) if silent or "patches" in facts else notes


def caveats_of(facts: Mapping[str, Any]) -> list[str]:
    """Return the sentences in a perceptual metric's description that a reader must not miss."""
    return [f"{str(facts[key]).rstrip('.')}." for key in ("note", "too_small") if key in facts]


def described_samples(curve: Result) -> str:
    """Return a curve's `channels` and `peak` as text."""
    keys = curve.samples
    return f"channels={keys['channels']} and peak={keys['peak']}" if keys else "8-bit RGB"


def _of_clips(curve: Result, key: str) -> set[tuple[str, str]]:
    rows = (row for point in curve.points_of_seeds for row in point.rows)
    return {(str(row.get("digest")), str(row.get(key))) for row in rows}


def _check_samples(a: Result, b: Result) -> list[str]:
    for curve, other in ((a, b), (b, a)):
        if not curve.protocol:  # somebody else's figures
            return [
                f"{curve.name} does not state its peak. It is taken to be {other.samples['peak']}."
            ]
    raise InputError(
        f"{a.name} was measured with {described_samples(a)}, and {b.name} with "
        f"{described_samples(b)}. Evaluate both with the same --channels and --peak."
    )
