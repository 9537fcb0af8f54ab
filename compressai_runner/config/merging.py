"""Stacks a config's layers: defaults, `base` entries, the file, then overrides."""

import glob
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from compressai_runner.config import objective
from compressai_runner.config.components import TASKS
from compressai_runner.config.distortion import SCALE, is_respelt, is_term, lambda_scale, weights_of
from compressai_runner.config.reading import Layer, read_file
from compressai_runner.config.schema import as_spec
from compressai_runner.support.errors import InputError, blaming, suggest
from compressai_runner.support.files import typed_path

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
MAX_FILES = 200

# Setting a key drops the keys listed for it from the layers below, since they conflict.
_CONFLICTS = {"steps": ["epochs"], "epochs": ["steps"], "stages": ["steps", "epochs"]}
_LOADER_CONFLICTS = {"path": ["dataset"], "dataset": ["path"]}


def preset_names() -> list[str]:
    """Return the names of the presets that come with the package."""
    files = sorted(PRESETS.rglob("*.yaml"))
    return [file.relative_to(PRESETS).with_suffix("").as_posix() for file in files]


def find(source: str, folder: Path) -> Path:
    """Return the path of the config file `source`, relative to `folder`, or else of that preset."""
    file = folder / typed_path(source)
    if os.path.isfile(file):
        return file
    if source in preset_names():
        return PRESETS / f"{source}.yaml"
    beside = glob.glob("*.y*ml", root_dir=file.parent)
    nearby = [str(Path(source).parent / other) for other in beside]
    cure = suggest(source, [*preset_names(), *nearby])
    raise InputError(f"'{source}' is neither a file nor a preset. {cure}")


def with_bases(
    layer: Layer, folder: Path, chain: tuple[Path, ...] = (), included: Iterator[int] | None = None
) -> list[Layer]:
    """Return the layers that `layer` inherits through `base`, lowest first, and then `layer`."""
    included = included or itertools.count()
    bases = layer.data.pop("base", None) or []
    where = f"{layer.origins.get('base')}: base"
    layers: list[Layer] = []
    for base in bases if isinstance(bases, list) else [bases]:
        with blaming(where):
            file = find(str(base), folder)
        if file.resolve() in chain:
            raise InputError(f"{where}: {file} ends up including itself. Remove one link.")
        if next(included) >= MAX_FILES:
            raise InputError(f"{where}: over {MAX_FILES} files are included. Flatten them.")
        layers += with_bases(read_file(file), file.parent, (*chain, file.resolve()), included)
    return [*layers, layer]


def with_terms(data: dict[str, Any], key: str, of_run: Any) -> dict[str, Any]:
    """If `key` sets one term of a distortion that is a plain name, write that name as a weight.

    `task.distortion.lpips=0.5` then adds a term to `mse`, instead of taking its place. A stage
    without a distortion of its own starts from `of_run`, the one that the run ends up with.
    """
    *path, term = key.split(".")
    if path[-1:] != ["distortion"] or not _is_task(tuple(path[:-1])) or not is_term(term):
        return data
    found = distortion_in(data, path[:-1]) or (path[0] == "stages" and of_run) or "mse"
    if not isinstance(found, str) or not is_term(found):
        return data
    weights: Any = weights_of(found)
    for name in reversed(path):
        weights = {name: weights}
    return merge(data, weights)


def distortion_in(data: Any, task: Iterable[str] = ("task",)) -> Any:
    """Return the distortion of the task at this path, or None if it sets none."""
    for name in (*task, "distortion"):
        data = data.get(name) if isinstance(data, dict) else None
    return data


def _is_task(path: tuple[str, ...]) -> bool:
    return path == ("task",) or (len(path) == 3 and path[::2] == ("stages", "task"))


def _with_type(task: dict[str, Any], new_type: Any) -> dict[str, Any]:
    """Return the keys that a task hands to one of another type, which takes its place.

    Those are the keys of the objective, and any that two built-in tasks have in common.
    """
    old, new = TASKS.defaults(task["type"]) or {}, TASKS.defaults(new_type) or {}
    shared = [key for key in old.keys() & new.keys() if old[key] == new[key]]
    kept = {key: value for key, value in task.items() if key in (*objective.KEYS, *shared)}
    return kept | {objective.INHERITED: [key for key in kept if key not in new]}


def merge(low: dict[str, Any], high: dict[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return `low` with `high` merged over it.

    Mappings are merged, lists are replaced, null removes a key, and a new `type` drops the
    inherited arguments. But a task keeps its objective, and a distortion the scale of its lambda.
    """
    if "type" in high and "type" in low and str(high["type"]).lower() != str(low["type"]).lower():
        low = _with_type(low, high["type"]) if _is_task(path) else {}
    in_loader = len(path) == 2 and path[0] == "loaders"
    rivals = _LOADER_CONFLICTS if in_loader else {} if path else _CONFLICTS
    beaten = {rival for key in rivals if high.get(key) is not None for rival in rivals[key]}
    is_distortion = path[-1:] == ("distortion",) and _is_task(path[:-1])
    if is_distortion:
        beaten = {term for term in low if is_respelt(term, high)}
    merged = {key: value for key, value in low.items() if key not in beaten}
    inherited = merged.pop(objective.INHERITED, ()) if _is_task(path) else ()
    if inherited := [key for key in inherited if key not in high]:
        merged[objective.INHERITED] = inherited
    for key, value in high.items():
        below = merged.get(key)
        if _is_task((*path, key)) and below is not None:
            value = as_spec(value)
        if value is None and path[:1] == ("stages",) and path[1:]:
            merged[key] = None  # kept until the stage is merged over the run's settings
        elif value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            if key == "distortion" and _is_task(path) and is_term(below):  # a name, but no type
                below = None
            below = as_spec(below)  # `model: mbt2018`
            merged[key] = merge(below if isinstance(below, dict) else {}, value, (*path, key))
        else:
            merged[key] = value
    if is_distortion and low and SCALE not in high and lambda_scale(merged) != lambda_scale(low):
        merged[SCALE] = lambda_scale(low)
    return merged
