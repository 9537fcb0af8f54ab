"""Turns a config file and its overrides into a complete, checked config."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from compressai_runner.config import (
    components,
    defaults,
    distortion,
    dry_runs,
    objective,
    schema,
    stages,
)
from compressai_runner.config.digests import DIGESTS
from compressai_runner.config.merging import find, merge, with_bases
from compressai_runner.config.reading import Layer, read_file, read_override
from compressai_runner.config.references import Reference
from compressai_runner.config.schema import Schema, validate
from compressai_runner.config.task_rules import as_weights, distortion_in
from compressai_runner.config.trainer import composing, translating
from compressai_runner.support.environment import REFERENCE
from compressai_runner.support.errors import InputError, blaming, from_newer_release, suggest
from compressai_runner.support.files import typed_path
from compressai_runner.support.secrets import redact_tree

FORMAT_VERSION = 3
DEFAULT_STEPS = 100_000
FIRST_KEYS = ("name", "root", "seed", "steps", "epochs", "steps_per_epoch", "model", "task")

_COLLECTIONS = {
    "models": components.MODELS,
    "optimizers": components.OPTIMIZERS,
    "schedulers": components.SCHEDULERS,
    "callbacks": components.CALLBACKS,
    "loggers": components.LOGGERS,
}
_SINGLES = {"runner": components.RUNNERS, "model": components.MODELS, "task": components.TASKS}


@dataclass(frozen=True)
class Config:
    """The complete settings of a run.

    Attributes:
        data: Every setting, as nested dicts. Entries that were removed from the defaults are None.
        origins: Where each dotted key was set, such as `file:line`, for error messages.
        file: The config file or preset that was read.
        references: The values that came from the environment, which are never stored.
    """

    data: dict[str, Any]
    origins: dict[str, str]
    file: Path
    references: Sequence[Reference] = field(default=(), repr=False)

    @property
    def folder(self) -> Path:
        return typed_path(self.data["root"]) / self.data["name"]


def to_yaml(data: dict[str, Any], unquoted: Collection[str] = ()) -> str:
    """Return YAML that loads as the same settings, except that secrets are hidden.

    `unquoted` has the references that stand for numbers or flags, which quotes would make text.
    """
    data = {"format_version": FORMAT_VERSION, **redact_tree(data)}
    dumper = type("Dumper", (_Dumper,), {"unquoted": unquoted})
    return yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes strings such as `1e-4` and `None`, which our reader would not read back as text."""

    unquoted: Collection[str] = ()

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = data[:1].isalpha() and data.lower() not in ("none", "null", "true", "false")
        plain = (plain and not REFERENCE.search(data)) or data in self.unquoted
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if plain else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def load_config(
    source: str | Path, overrides: Iterable[str] = (), dry_run: bool | None = None
) -> Config:
    """Read a config file or preset, apply overrides, fill in the defaults and check the result.

    Args:
        source: The path of a YAML file, or the name of a preset. A config of CompressAI-Trainer is
            translated, and takes Hydra's overrides too.
        overrides: Strings of the form `key=value`, as on the command line, such as
            `task.lmbda=0.01`.
        dry_run: Whether to shorten the run to a few steps, in a new folder under `<root>/dry-runs`.
            By default it is true if the environment has `DRY_RUN=1`.

    Returns:
        The complete config. Its `data` holds every setting, and its `folder` is the run's folder.

    Raises:
        InputError: If the file cannot be found or read, a key or value is not valid, or the config
            describes a sweep.
    """
    file, layers, changes = read_layers(source, overrides)
    config = resolve(file, [*layers, *changes])
    if dry_runs.is_wanted(dry_run):
        return as_dry_run(config, int(os.environ.get("WORLD_SIZE", "1")))
    return config


def load_stored(file: Path) -> Config:
    """Read a run's `config.yaml` as it was recorded, whatever the environment holds now."""
    own = read_file(file, expand=False)
    config = resolve(file, _layers_of(file, own))
    digests = {DIGESTS: own.data[DIGESTS]} if isinstance(own.data.get(DIGESTS), dict) else {}
    return replace(config, data=config.data | digests)


def _layers_of(file: Path, own: Layer) -> list[Layer]:
    lowest = Layer({"name": file.stem, **defaults.CONFIG}, {"": str(file)})
    return [lowest, *with_bases(own, file.parent, (file.resolve(),))]


def read_layers(
    source: str | Path, overrides: Iterable[str]
) -> tuple[Path, list[Layer], list[Layer]]:
    """Return the config's path, its layers (defaults, bases, the file) and the override layers."""
    file = find(str(source), Path())
    if composing.is_config(file):
        own, overrides = translating.layer_of(file, overrides)
        file = Path(file.name)  # code is looked for beside a config, but not beside a foreign one
    else:
        own = read_file(file)
    layers = _layers_of(file, own)
    changes = [layer for text in overrides for layer in with_bases(read_override(text), Path())]
    layers[1:1] = _of_first_weights([*layers, *changes])
    if not any(layer.data.keys() & {"name", "root"} for layer in changes):
        layers += _where_it_lies(file, layers)
    return file, layers, changes


def _of_first_weights(layers: list[Layer]) -> list[Layer]:
    """Return the model and the loss of CompressAI-Trainer's run in `init_from`, as defaults."""
    given = [layer.data["init_from"] for layer in layers if "init_from" in layer.data]
    if not (given and composing.is_run(folder := typed_path(str(given[-1])))):
        return []
    task = stack(layers).data.get("task")
    chosen = {"lmbda", "distortion", "loss", "own_loss"}
    is_open = isinstance(task, dict) and task.get("type") == "image" and chosen.isdisjoint(task)
    return [translating.defaults_from(folder, with_loss=is_open)]


def _where_it_lies(file: Path, layers: list[Layer]) -> list[Layer]:
    """Return the layer that points a run's or a study's `config.yaml` at its present folder."""
    folder = file.resolve().parent
    has_record = (folder / "run.json").exists() or (folder / "study.json").exists()
    if file.name != "config.yaml" or not has_record:
        return []
    stored = stack(layers).data
    root, name = typed_path(str(stored.get("root", ""))), Path(str(stored.get("name")))
    if (root / name).resolve() == folder:
        return []
    if root.resolve() in folder.parents:  # it was renamed, and stays in the same Aim repo
        place = {"name": str(folder.relative_to(root.resolve()))}
    else:
        depth = 2 if (folder.parent / "study.json").exists() else 1
        if folder.parts[-len(name.parts) :] == name.parts:
            depth = len(name.parts)
        root = folder.parents[depth - 1]
        place = {"root": os.path.relpath(root), "name": str(folder.relative_to(root))}
    return [Layer(place, dict.fromkeys(place, str(file)))]


def stack(layers: Iterable[Layer]) -> Layer:
    """Merge the layers into one. Later layers take precedence."""
    whole, layers = Layer(), list(layers)
    task: dict[str, Any] = {}
    for layer in layers:  # first the run's task alone, since a stage's terms are added to it
        if "task" in layer.data:
            task = merge(task, as_weights(task, layer.key, None))
            task = merge(task, {"task": layer.data["task"]})
    for layer in layers:
        whole.origins |= layer.origins
        whole.references += layer.references
        with located(whole.origins):
            _check_removals(whole.data, layer.data)
        whole.data = merge(whole.data, as_weights(whole.data, layer.key, distortion_in(task)))
        whole.data = merge(whole.data, layer.data)
    return whole


def resolve(file: Path, layers: Iterable[Layer]) -> Config:
    """Merge the layers, fill in the defaults, and check the config and each of its stages."""
    whole = stack(layers)
    with located(whole.origins):
        config = Config(_complete(whole.data), whole.origins, file, whole.references)
    stages_of(config)
    return config


def stages_of(config: Config) -> dict[str, Config]:
    """Return a complete config for each stage, by name."""
    found = {}
    for name in config.data.get("stages", ()):
        with blaming(f"stage {name}"):
            found[name] = resolve(config.file, stages.layers_of(config.data, config.origins, name))
            if not any(loader.startswith("train") for loader in found[name].data["loaders"]):
                raise InputError("it has steps, but no training loader. Add one.")
    stages.check_models({name: stage.data for name, stage in found.items()})
    return found


def as_dry_run(config: Config, ranks: int) -> Config:
    """Return the config cut to a few small steps, in a new folder under `<root>/dry-runs`."""

    def limits(data: dict[str, Any]) -> dict[str, Any]:
        return dry_runs.limits(data["loaders"], ranks, of_clips="intra_period" in data["task"])

    data = merge(config.data, limits(config.data) | dry_runs.moved(config.data))
    parts = {name: limits(stage.data) for name, stage in stages_of(config).items()}
    if parts:
        data = merge(data, {"stages": parts}) | {"steps": sum(p["steps"] for p in parts.values())}
    return replace(config, data=data)


@contextlib.contextmanager
def located(origins: dict[str, str]) -> Iterator[None]:
    """Prefix an `InputError` that names a key with the file and line where the key was set."""
    try:
        yield
    except InputError as error:
        if not error.key:
            raise
        key = error.key
        while key not in origins:
            key = key.rpartition(".")[0]
        raise InputError(f"{origins[key]}: {error}") from error.__cause__


def _check_removals(low: dict[str, Any], high: dict[str, Any]) -> None:
    """Raise if `high` sets an unknown key or entry to null.

    A mistyped `loggers.aimm: null` would otherwise leave `aim` in place, unnoticed.
    """
    for key, value in high.items():
        if value is None and key not in Schema.model_fields:
            raise InputError(f"unknown key. {suggest(key, Schema.model_fields)}", key)
        if key in (*_COLLECTIONS, "loaders", "sweep") and isinstance(value, dict):
            below = low.get(key) if isinstance(low.get(key), dict) else {}
            known = {**defaults.CONFIG.get(key, {}), **(below or {})}
            for name in value:
                usual = name in known or (key == "loaders" and name in schema.LOADER_KINDS)
                if value[name] is None and not usual:
                    cure = suggest(name, known)
                    raise InputError(f"there is no such entry to remove. {cure}", f"{key}.{name}")


def _complete(raw: dict[str, Any]) -> dict[str, Any]:
    if raw.pop("format_version", 1) not in range(1, FORMAT_VERSION + 1):
        raise InputError(from_newer_release("it"), "format_version")
    if raw.pop("sweep", None):
        raise InputError(
            "this config is a study of several runs. Start it with `compressai-runner sweep` "
            "(from Python, run_sweep), or add sweep=null to train a single run.",
            "sweep",
        )
    raw.pop("study", None)
    raw.pop("tune", None)
    raw.pop(DIGESTS, None)
    data = validate(Schema, raw).model_dump()
    if data["steps"] and data["epochs"]:
        raise InputError("give `steps` or `epochs`, not both.", "epochs")
    if data["stages"]:
        data["steps"] = stages.total_steps(data)
    if not data["epochs"]:
        data["steps"] = data["steps"] or DEFAULT_STEPS
    if data["init_from"] and data["load_from"]:
        raise InputError("give `init_from` (weights) or `load_from` (all), not both.", "init_from")
    data["init"] = validate(schema.InitConfig, data["init"], "init").model_dump(exclude_unset=True)
    divergence = validate(schema.DivergenceConfig, data["divergence"], "divergence")
    data["divergence"] = divergence.model_dump(exclude_unset=True)
    data["engine"] = validate(schema.EngineConfig, data["engine"], "engine").model_dump()
    if not data["loaders"]:
        raise InputError("add one, such as `train: {path: photos}`.", "loaders")
    for name, loader in data["loaders"].items():
        data["loaders"][name] = schema.complete_loader(name, loader).model_dump(exclude_none=True)
    if taken := components.TASKS.defaults(data["task"].get("type")):
        objective.check_inherited(data["task"], taken)
    for key, registry in _SINGLES.items():
        data[key] = registry.complete(data[key], key)
    task = data["task"]
    if "distortion" in task:
        lmbdas = task.get("lmbdas")
        lmbda = lmbdas[0] if lmbdas and isinstance(lmbdas, list) else task.get("lmbda")
        task["distortion"] = distortion.fitting(task["distortion"], lmbda)
    if taken and "distortion" in taken and "loss" not in task:
        distortion.checked(task["distortion"])  # now, so that a typo does not wait for torch
    for key, registry in _COLLECTIONS.items():
        for name, spec in data[key].items():
            implied = {"type": name} if key in ("callbacks", "loggers") else {}
            data[key][name] = registry.complete(implied | spec, f"{key}.{name}")
        data[key] |= {name: None for name in defaults.CONFIG.get(key, {}) if name not in data[key]}
    # The default seed is 0, so "no seed" has to be written down.
    kept = {k: v for k, v in data.items() if v not in (None, [], {}) or k == "seed"}
    return {key: kept[key] for key in FIRST_KEYS if key in kept} | kept
