"""Finds a result's medium. A new medium is added here, and in `data/loaders.py`."""

from compressai_runner.curves.result.result import Result
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium

_BY_NOUN = {medium.noun: medium for medium in (IMAGES, CLIPS)}


def medium_of(result: Result) -> Medium:
    """Return the medium of a result, with the options that it was measured with."""
    return _BY_NOUN[result.images.noun].changed(**result.video, **result.samples)
