"""Looks up the published curves in anchors.json, which tools/build_anchors.py writes."""

import functools
import json
import shlex
from importlib import resources
from typing import Any

from compressai_runner.curves.image_sets import ImageSet, OtherImages, may_be
from compressai_runner.curves.result import RatePoint, Result
from compressai_runner.curves.result_file import points_of
from compressai_runner.curves.sets import SETS

_MEASURABLE = ("jpeg", "webp", "jpeg2000", "x264", "x265")


@functools.cache
def _data() -> dict[str, Any]:
    return json.loads((resources.files(__package__) / "anchors.json").read_bytes())


def anchor_names() -> list[str]:
    return list(dict.fromkeys(entry["name"] for entry in _data()["anchors"]))


def anchors_called(name: str) -> list[Result]:
    """Return the published curves of this name, one for each data set that it was measured on."""
    return [
        Result(
            entry["title"],
            entry["source"],
            tuple(map(RatePoint, points_of(entry["points"], name))),
            ImageSet(entry["images"], "published"),
            entry["rate"],
            {"video": entry.get("video")},
            published=True,
        )
        for entry in _data()["anchors"]
        if entry["name"] == name
    ]


def anchors_on(images: ImageSet) -> dict[str, Result]:
    """Return the published curves for this set of images, by name."""
    found = ((name, curve) for name in anchor_names() for curve in anchors_called(name))
    return {name: curve for name, curve in found if curve.images.standard == images.standard}


def anchor_for(name: str, test: Result) -> Result:
    """Return the published curve `name` on the images of `test`, or raise OtherImages."""
    found = {str(curve.images.standard): curve for curve in anchors_called(name)}
    if test.images.standard in found:
        return found[test.images.standard]
    if possible := [each for each in found if may_be(test.images, each)]:
        choices = " or ".join(f"{name}@{each}" for each in possible)
        raise OtherImages(
            f"{test.origin} does not show which standard set it was measured on. If you know, "
            f"write {choices}."
        )
    sets = ", ".join(SETS[each].title for each in found)
    codec = name if name in _MEASURABLE else "x265" if test.images.clips else "webp"
    data = shlex.quote(test.images.path or "FOLDER")
    raise OtherImages(
        f"the anchor {name} was measured on {sets}, and {test.origin} on other images "
        f"({test.images}). Measure an anchor on those, and name its file: "
        f"compressai-runner evaluate {codec} --data {data} --out {codec}.json"
    )


@functools.cache
def published_sets() -> dict[str, str]:
    """Return the name of each well-known curve's data set, by the curve's `figures_digest`."""
    return {digest: name for name, digests in _data()["digests"].items() for digest in digests}
