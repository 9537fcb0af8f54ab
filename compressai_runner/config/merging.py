"""Stacks a config's layers: defaults, `base` entries, the file, then overrides."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from compressai_runner.config.reading import Layer, read_file
from compressai_runner.config.rules import Rules, Spec
from compressai_runner.config.task_rules import DistortionRules, TaskRules
from compressai_runner.support.errors import InputError, blaming, suggest
from compressai_runner.support.files import typed_path

_PACKAGE = Path(__file__).parents[1]
# The wheel holds the presets inside the package; a checkout has them beside it.
PRESETS = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
MAX_FILES = 200

#: The mappings that have rules of their own, by their keys.
_RULES = {
    "": Rules({"steps": ["epochs"], "epochs": ["steps"], "stages": ["steps", "epochs"]}),
    r"loaders\.[^.]+": Rules({"path": ["dataset"], "dataset": ["path"]}),
    r"(stages\.[^.]+\.)?task": TaskRules(),
    r"(stages\.[^.]+\.)?task\.distortion": DistortionRules(),
}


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


def merge(low: Spec, high: Spec, path: tuple[str, ...] = ()) -> Spec:
    """Return `low` with `high` merged over it, by the rules of the mapping at `path`.

    Mappings are merged, lists are replaced, and null removes a key.
    """
    merged = _rules_at(path).inherited(low, high)
    for key, value in high.items():
        rules, below = _rules_at((*path, key)), merged.get(key)
        if below is not None:
            value = rules.overriding(value)
        if value is None and path[:1] == ("stages",) and path[1:]:
            merged[key] = None  # kept until the stage is merged over the run's settings
        elif value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            below = rules.expanded(below)
            merged[key] = merge(below if isinstance(below, dict) else {}, value, (*path, key))
        else:
            merged[key] = value
    return _rules_at(path).finished(merged, low, high)


def _rules_at(path: tuple[str, ...]) -> Rules:
    key = ".".join(map(str, path))
    return next((rules for keys, rules in _RULES.items() if re.fullmatch(keys, key)), Rules())
