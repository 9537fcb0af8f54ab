"""Counts the work in a config's run, and estimates its hours and memory from one timed step."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from compressai_runner.config.loading import Config, stages_of
from compressai_runner.config.schema import crop_sides
from compressai_runner.data.patches import patches_at
from compressai_runner.media.fetched_sets import PREFIX
from compressai_runner.media.folders import list_images
from compressai_runner.support.errors import InputError

_STEPS_IF_UNKNOWN = 100_000


@dataclass(frozen=True)
class Load:
    """One training loader of one stage."""

    config: Config
    name: str
    #: None if the run counts epochs, over images that cannot be counted.
    steps: float | None

    @property
    def loader(self) -> dict[str, Any]:
        return self.config.data["loaders"][self.name]

    @property
    def pixels_in_a_sample(self) -> int:
        return math.prod(crop_sides(self.loader["crop"])) * self.loader.get("frames", 1)

    @property
    def pixels_in_a_batch(self) -> int:
        return self.loader["batch_size"] * self.pixels_in_a_sample

    @property
    def pixels_in_a_step(self) -> int:
        return self.pixels_in_a_batch * self.config.data["accumulate"]


def loads_of(config: Config) -> list[Load]:
    """List the training loaders of every stage, each with its number of steps."""
    loads = []
    for part in stages_of(config).values() or [config]:
        names = [name for name in part.data["loaders"] if name.startswith("train")]
        loads += [Load(part, name, _steps(part.data, name, len(names))) for name in names]
    if not loads:
        raise InputError(f"{config.file} has no training loader, so there is no step to try.")
    return loads


def _steps(data: dict[str, Any], name: str, loaders: int) -> float | None:
    if "steps" in data:
        return data["steps"] / loaders  # they take turns
    loader = data["loaders"][name]
    if "path" in loader and "frames" not in loader and not loader["path"].startswith(PREFIX):
        with contextlib.suppress(InputError):
            place = loader["path"], "train", loader.get("split")
            images = range(len(patches_at(*place) or list_images(*place).names))
            samples_in_a_step = loader["batch_size"] * data["accumulate"]
            count = len(images[: loader.get("limit")])
            return data["epochs"] * math.ceil(count / samples_in_a_step)
    return None


def estimate(
    loads: list[Load], timed: dict[str, Any], pixels: int, missing_bytes: float
) -> dict[str, Any]:
    """Estimate the whole run's time and memory from a timed step.

    A step's time, apart from the update, is taken to be proportional to its pixels.

    Args:
        loads: The run's training loaders.
        timed: The check that was timed with the run's speed-ups.
        pixels: The number of pixels in each timed step.
        missing_bytes: The memory that the run's largest batch needs beyond the timed one.
    """
    notes = ["That is training alone, without validation and inference."]
    counts = [load.steps for load in loads if load.steps is not None]
    if len(counts) < len(loads):
        counts = [_STEPS_IF_UNKNOWN / len(loads)] * len(loads)
        notes.append("The run's own number of steps depends on images that could not be counted.")
    update = timed["ms_per_update"] or 0.0
    spans = [update + (timed["ms_per_step"] - update) * x.pixels_in_a_step / pixels for x in loads]
    if any(load.pixels_in_a_step != pixels for load in loads):
        notes.append("It is scaled from the batch that was timed.")
    milliseconds = sum(count * span for count, span in zip(counts, spans, strict=True))
    return {
        "steps": round(sum(counts)),
        "ms_per_step": milliseconds / sum(counts),
        "hours": milliseconds / 3.6e6,
        "memory_gb": timed["memory_gb"] + missing_bytes / 1e9,
        "notes": notes,
    }
