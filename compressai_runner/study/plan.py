"""Turns a config with `sweep` into its members. Nothing here imports torch or writes a file."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compressai_runner.config import dry_runs, grid, loading
from compressai_runner.config.distortion import is_term, lambda_scale, weights_of
from compressai_runner.config.loading import Config, located
from compressai_runner.config.merging import with_bases
from compressai_runner.config.reading import Layer, leaves, read_override
from compressai_runner.config.references import references_in, with_references
from compressai_runner.config.schema import StudyConfig, WarmStartConfig, validate
from compressai_runner.store.study_record import StudyRecord, variants_of
from compressai_runner.study import slurm_options
from compressai_runner.study.member import Member, changed
from compressai_runner.study.variants import baseline_of, names_of
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import typed_path


@dataclass(frozen=True)
class Study:
    """A study's settings and members, as `load_study` plans them."""

    name: str
    root: Path
    settings: StudyConfig
    sweep: dict[str, Any]
    members: list[Member]
    origins: dict[str, str]
    #: The number of a member's processes on each node, and the number of its nodes.
    ranks: int
    nodes: int
    #: The swept values of the variant that the others are compared with, without the seed.
    baseline: grid.Values
    #: The names of variants, as in `StudyRecord`.
    names: dict[str, str]

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def parents_first(self) -> list[Member]:
        return sorted(self.members, key=lambda member: member.parent is not None)

    def record(self) -> StudyRecord:
        lengths = {member.label: member.length for member in self.members}
        folders = {member.label: member.config.folder.name for member in self.members}
        folders = {label: name for label, name in folders.items() if name != label}
        has_anchors = "anchors" in self.settings.model_fields_set
        anchors = without_values(self.settings.anchors) if has_anchors else None
        facts = self.sweep, self.settings.rate, self.baseline, lengths, folders, self.names, anchors
        return StudyRecord(self.folder, *facts, across_protocols=self.settings.across_protocols)


def load_study(source: str | Path, overrides: Iterable[str] = (), dry_run: bool = False) -> Study:
    """Read a config with `sweep`, and resolve and check the config of each member."""
    return plan_study(*loading.read_layers(source, overrides), dry_run)


def plan_study(
    file: Path, layers: list[Layer], changes: list[Layer], dry_run: bool = False
) -> Study:
    """As `load_study`, for a config that has been read as its layers and its overrides."""
    whole = loading.stack([*layers, *changes])
    sweep = whole.data.get("sweep")
    with located(whole.origins):
        if not sweep or not isinstance(sweep, dict):
            cure = "`sweep: {task.lmbda: [0.0035, 0.013]}`. A single run is for `train`."
            raise InputError(f"expected keys with their values, such as {cure}", "sweep")
        _check_nothing_private(whole)
        settings = validate(StudyConfig, whole.data.get("study", {}), "study")
        if "rate" in settings.model_fields_set and settings.rate not in sweep:
            raise InputError(f"{settings.rate} is not a key of `sweep`.", "study.rate")
        if settings.rate not in sweep and "task.target_bpp" in sweep:
            settings.rate = "task.target_bpp"
        ranks, nodes = slurm_options.shape(settings)
        points = grid.points(sweep)
        names = names_of(settings, sweep, whole.data.get("label") and str(whole.data["label"]))
        baseline = baseline_of(settings, sweep, names)
        warm, warm_layers = _warm_start(settings, points, whole.origins)
    below = [*layers, *changes, Layer({"sweep": None})]
    above = _overrides_inside(sweep, changes)
    members, parents = [], {}
    for values in points:
        label = grid.label(values)
        with blaming(f"member {label}"):
            own = [*below, *_layers(values, whole.origins, file.parent), *above]
            if warm is not None and values[settings.rate] != warm.parent:
                own += warm_layers
                parents[label] = grid.label(values | {settings.rate: warm.parent})
            config = loading.resolve(file, own)
            _check_ladders(sweep, config)
        variant = {key: value for key, value in values.items() if key != settings.rate}
        members.append(Member(label, variant, config))
    _check_distinct(members)
    if settings.rate == "task.lmbda" and len({repr(p.get("task.lmbda")) for p in points}) > 1:
        for member in members:
            _check_lambda_sets_rate(member.config)
    name = members[0].config.data["name"]
    if dry_run:
        _, name = dry_runs.place("", name)
    variants = variants_of(sweep, settings.rate)
    for member in members:
        config = loading.as_dry_run(member.config, ranks * nodes) if dry_run else member.config
        loggers = config.data["loggers"]
        if loggers["aim"] and loggers["aim"]["type"] == "aim":  # so that Aim groups the members
            loggers = loggers | {"aim": {"experiment": name} | loggers["aim"]}
        shown = names.get(grid.label(variants[member.label]))
        member.config = changed(config, name=f"{name}/{member.label}", label=shown, loggers=loggers)
    by_label = {member.label: member for member in members}
    for label, parent in parents.items():
        with blaming(f"member {label}"):
            _start_from(by_label[label], by_label[parent])
    root = typed_path(members[0].config.data["root"])
    return Study(name, root, settings, sweep, members, whole.origins, ranks, nodes, baseline, names)


def _check_nothing_private(whole: Layer) -> None:
    """Refuse a private value among the settings that become folders' names and SLURM's scripts."""
    private = {each.text for each in whole.references}
    for key, text in references_in(with_references(whole.data, whole.references)):
        if text in private and key.startswith(("sweep.", "study.slurm.", "label")):
            cure = "Write the value itself, or let the shell fill it in."
            raise InputError(f"the study's files would show the value of {text}. {cure}", key)


def _layers(values: grid.Values, origins: dict[str, str], folder: Path) -> list[Layer]:
    """Return the config layers that set one point's swept values.

    Wider keys come first, and a `type` comes before its arguments, which it would otherwise drop.
    """

    def depth(key: str) -> int:
        return -1 if key == "base" else key.removesuffix(".type").count(".")

    layers = []
    for key in sorted(values, key=lambda key: (depth(key), key)):
        place = origins.get(f"sweep.{key}", origins[""])
        # Create the entry before null removes it, since the config may not have it otherwise.
        in_turn = [{}, None] if values[key] is None else [values[key]]
        for value in in_turn:
            places = dict.fromkeys([key, *dict(leaves(value, key))], place)
            for name in reversed(key.split(".")):
                value = {name: value}
            layers += with_bases(Layer(value, places, key), folder)
    return layers


def _overrides_inside(sweep: dict[str, Any], changes: list[Layer]) -> list[Layer]:
    """Return the overrides that apply on top of swept values, as `model.N=8` does on `model`.

    An override of a swept key itself would have no effect, so it raises `InputError`.
    """
    inside = tuple(f"{key.removesuffix('.type')}." for key in sweep)
    kept = []
    for layer in changes:
        keys = [key for key, _ in leaves(layer.data) if layer.origins.get(key) == "command line"]
        for key in filter(sweep.__contains__, keys):
            raise InputError(
                f"{key} is swept, so {key}=... would have no effect. Give its values as "
                f"'sweep.{key}=[...]', or add sweep.{key}=null."
            )
        if keys and all(key.startswith(inside) and not key.endswith(".type") for key in keys):
            kept.append(layer)
    return kept


def _warm_start(
    settings: StudyConfig, points: list[grid.Values], origins: dict[str, str]
) -> tuple[WarmStartConfig | None, list[Layer]]:
    if settings.warm_start is None:
        return None, []
    key = "study.warm_start"
    warm = validate(WarmStartConfig, settings.warm_start, key)
    if not any(settings.rate in each and each[settings.rate] == warm.parent for each in points):
        message = f"{warm.parent!r} is not among the values of sweep.{settings.rate}. Choose one."
        raise InputError(message, f"{key}.parent")
    layers = [Layer({"steps": warm.steps, "init_from": None, "init": None, "load_from": None})]
    place = origins.get(f"{key}.overrides", origins[""])
    for text in warm.overrides:
        with blaming(key=f"{key}.overrides"):
            layer = read_override(text)
        for name, _ in leaves(layer.data):
            if name in (settings.rate, "name", "root", "init_from", "load_from"):
                raise InputError(f"the study sets {name} itself. Remove it.", f"{key}.overrides")
        layers += with_bases(replace(layer, origins=dict.fromkeys(layer.origins, place)), Path())
    return warm, layers


def _start_from(member: Member, parent: Member) -> None:
    if any(member.config.data.get(k) != parent.config.data.get(k) for k in ("model", "models")):
        raise InputError(f"a warm start needs the model of {parent.label}, and this is another.")
    member.parent = parent
    member.config = changed(member.config, init_from=str(parent.config.folder))


def _check_ladders(sweep: dict[str, Any], config: Config) -> None:
    distortion = config.data["task"].get("distortion")
    is_known = all(map(is_term, weights_of(distortion)))  # a user's task may have others, or none
    for key, ladder in sweep.items():
        if isinstance(ladder, str) and is_known and ladder.lower() != lambda_scale(distortion):
            raise InputError(
                f"sweep.{key} is the ladder for {ladder}, but task.distortion is {distortion}. "
                "Make them agree, or list the values."
            )


def _check_lambda_sets_rate(config: Config) -> None:
    """Refuse a curve over lambda whose points would all come to one rate."""
    tasks = [part.data["task"] for part in loading.stages_of(config).values() or [config]]
    if all("target_bpp" in task for task in tasks):
        raise InputError(
            "with task.target_bpp, it is only where lambda starts, so a curve's points would all "
            "get one rate. Set task.target_bpp to null, or sweep it and name it in study.rate.",
            "sweep.task.lmbda",
        )
    if all(task["type"] == "image" and task.get("own_loss") for task in tasks):
        raise InputError(
            "it does nothing with task.own_loss, so a curve's points would all be one model. "
            "Sweep the model's own argument, and name that key in study.rate.",
            "sweep.task.lmbda",
        )


def _check_distinct(members: list[Member]) -> None:
    seen: dict[str, Member] = {}
    for member in members:
        for key in (member.label.lower(), json.dumps(member.config.data, sort_keys=True)):
            if (twin := seen.setdefault(key, member)) is not member:
                raise InputError(f"{twin.label} and {member.label} are the same run. Keep one.")
