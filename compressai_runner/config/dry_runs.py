"""What a dry run changes in a run's settings, whether a config or Python gives them."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.config.schema import complete_loader, loader_kind

STEPS = 3
BATCH_SIZE = 2


def is_wanted(dry_run: bool | None) -> bool:
    """Return `dry_run` or, for None, whether the environment variable `DRY_RUN` asks for one."""
    asked = os.environ.get("DRY_RUN", "").lower() in ("1", "true", "yes", "on")
    return asked if dry_run is None else dry_run


def limits(loaders: Mapping[str, Any], ranks: int, *, of_clips: bool) -> dict[str, Any]:
    """Return the settings that cut a run to a few steps on small batches.

    `loaders` has the changes to each loader that is given by its settings. `of_clips` says that the
    task codes video.
    """
    specs = {name: spec for name, spec in loaders.items() if isinstance(spec, Mapping)}
    return {
        "steps": STEPS * max(1, sum(loader_kind(name) == "train" for name in loaders)),
        "steps_per_epoch": STEPS,
        # A few steps without a warm-up may well harm trained weights, and a dry run keeps none.
        "divergence": {"factor": 1000.0},
        "loaders": {name: _loader(name, spec, ranks, of_clips) for name, spec in specs.items()},
    }


def _loader(name: str, spec: Any, ranks: int, of_clips: bool) -> dict[str, int]:
    given, changes = complete_loader(name, spec), {"workers": 0}
    if loader_kind(name) != "train":
        changes["limit"] = min(given.limit or BATCH_SIZE, BATCH_SIZE)
    if loader_kind(name) == "infer" and (given.frames or of_clips):
        changes["frames"] = min(given.frames or STEPS, STEPS)
    if given.batch_size:
        changes["batch_size"] = min(given.batch_size, BATCH_SIZE * ranks)
    return changes


def place(root: str | Path, name: str) -> tuple[Path, str]:
    """Return a dry run's root, which has an Aim repo of its own, and a name that is always new."""
    return Path(root, "dry-runs"), f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def moved(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides that move a config to its `place`, with the weights that it needs."""
    root, name = place(config["root"], config["name"])
    changes: dict[str, Any] = {"root": str(root), "name": name}
    if "load_from" in config:  # the loaded step count would leave no steps to run
        changes |= {"load_from": None, "init_from": config["load_from"], "init": None}
    elif config["phase"] == "infer" and "init_from" not in config:
        changes |= {"init_from": str(Path(config["root"], config["name"])), "init": None}
    return changes
