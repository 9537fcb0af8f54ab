"""Finds a result's or a config's medium. A new medium is added here, and in `data/loaders.py`."""

from collections.abc import Mapping
from typing import Any

from compressai_runner.curves.result.result import Result
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.images.medium import IMAGES
from compressai_runner.media.medium import Medium

_BY_NOUN = {medium.noun: medium for medium in (IMAGES, CLIPS)}


def medium_of(result: Result) -> Medium:
    """Return the medium of a result, with the options that it was measured with."""
    return _BY_NOUN[result.images.noun].changed(**result.video, **result.samples)


def medium_of_task(task: Mapping[str, Any]) -> Any:
    """Return the medium that a built-in task's config describes, without building the task."""
    medium = CLIPS if task["type"] == "video" else IMAGES
    return medium.changed(**{key: task.get(key) for key in medium.options})
