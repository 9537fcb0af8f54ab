"""Looks up the published curves in anchors.json, which tools/build_anchors.py writes."""

import functools
import json
from importlib import resources
from typing import Any

from compressai_runner.curves.result.image_sets import ImageSet, OtherImages, may_be
from compressai_runner.curves.result.result import RatePoint, Result
from compressai_runner.curves.result.sets import SETS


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
            tuple(
                RatePoint(dict(zip(entry["points"], values, strict=True)))
                for values in zip(*entry["points"].values(), strict=True)
            ),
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
        said = f" says only {test.images.claim}, and" if test.images.claim else ""
        raise OtherImages(
            f"{test.origin}{said} does not show which standard set it was measured on. If you "
            f"know, write {choices}."
        )
    sets = ", ".join(SETS[each].title for each in found)
    codec = "x265" if test.images.clips else "hevc or vtm:22,27,32,37"
    guess = " If its title or path misleads, write FILE@SET." if test.images.is_guessed else ""
    raise OtherImages(
        f"the anchor {name} was measured on {sets}, and {test.origin} on other images "
        f"({test.images}). Name a standard codec such as {codec}, which is measured on those, or "
        f"a file of your own.{guess}"
    )


@functools.cache
def published_sets() -> dict[str, str]:
    """Return the name of each well-known curve's data set, by the curve's `figures_digest`."""
    return {digest: name for name, digests in _data()["digests"].items() for digest in digests}
