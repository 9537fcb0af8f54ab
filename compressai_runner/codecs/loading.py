"""From a run, a checkpoint or a bundle to a Codec."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.codecs import bundle
from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned import LearnedCodec
from compressai_runner.codecs.learned_video import LearnedVideoCodec
from compressai_runner.codecs.trial import check_model
from compressai_runner.codecs.variable_rate import VariableRateCodec
from compressai_runner.codecs.video import VideoSettings
from compressai_runner.config.components import TASKS
from compressai_runner.config.importing import import_object, search_in
from compressai_runner.config.loading import load_config
from compressai_runner.config.merging import merge
from compressai_runner.config.reading import read_override
from compressai_runner.models.architectures import (
    Spec,
    build_model,
    is_registered,
    is_video_model,
    stock_models,
)
from compressai_runner.models.tables import freeze_tables, make_tables
from compressai_runner.store.checkpoint import is_ours, read_checkpoint, weights_in
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.secrets import redact_tree

#: A registered name, `module.Class`, `file.py:Class`, or a mapping with `type` and arguments.
ModelName = str | Spec | None


def load_bundle(path: str | Path, *, model: ModelName = None, device: str = "auto") -> Codec:
    """The codec in a bundle. One of your own class opens only if `model` names that class."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"there is no bundle {path}. Make one with `compressai-runner export`.")
    if not bundle.is_bundle(content := read_checkpoint(path)):
        raise InputError(f"{path} is not a bundle. Make one of it with `compressai-runner export`.")
    return _from_bundle(path, content, model, choose_device(device))


def load_codec(
    path: Path,
    model: ModelName = None,
    device: str = "auto",
    pad_multiple: int | None = None,
    run_code: bool = True,
) -> Codec:
    """A run folder means its `last.pt`, as it does for `init_from`."""
    if path.is_dir():
        if not RunFolder(path).last.is_file():
            raise InputError(f"{path} has no checkpoints/last.pt. Name a run's folder, or a file.")
        path = RunFolder(path).last
    target, checkpoint = choose_device(device), read_checkpoint(path)
    if bundle.is_bundle(checkpoint):
        return _from_bundle(path, checkpoint, model, target)
    states = weights_in(checkpoint, path)
    config, trusted = _config_of(path, checkpoint, run_code)
    main = "model" if "model" in states else next(iter(states))
    spec = _choose_spec(config.get("model"), model, path, trusted)
    network, spec = _build(spec, states[main], path, target)
    task: Spec = {"type": "video" if is_video_model(network) else "image"}
    task = _task_in(config, checkpoint.get("stage", {}).get("name")) if config else task
    if task["type"] in TASKS._builtins:
        codec: Codec = _built_in(task, network, pad_multiple)
    elif trusted:
        others = config.get("models", {}).items()
        models = {name: _build(each, states[name], path, target)[0] for name, each in others}
        codec = _codec_of(task, {main: network, **models}, path)
    else:
        raise InputError(
            f"{path} was trained by the task {task['type']!r}, whose code a checkpoint alone may "
            "not load. Name the file in its run's folder, or export a bundle from there."
        )
    if isinstance(codec, LearnedCodec):
        check_model(codec, str(path))
    bare = not config and is_registered(spec["type"])
    codec.origin = {
        "source": f"{spec['type']}:" * bare + str(path.absolute()),
        "label": config.get("name", spec["type"]),
        "model": redact_tree(spec),
        **({"step": checkpoint["step"]} if is_ours(checkpoint) else {}),
        **({"config": redact_tree(config)} if config else {}),
    }
    return codec


def _built_in(task: Spec, network: nn.Module, pad_multiple: int | None) -> LearnedCodec:
    """Without the task itself, whose `loss` may name code."""
    multiple = pad_multiple or task.get("pad_multiple", 128 if task["type"] == "video" else 64)
    if task["type"] == "video":
        given = {key: task.get(key) for key in VideoSettings.model_fields}
        return LearnedVideoCodec(network, multiple, VideoSettings().changed(**given))
    if task["type"] == "variable_rate":
        return VariableRateCodec(network, multiple, task.get("levels"))
    return LearnedCodec(network, multiple)


def choose_device(name: str) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    usable = {"auto": "cuda:0" if count else "cpu", "cpu": "cpu"}
    usable |= {f"cuda:{n}": f"cuda:{n}" for n in range(count)} | (
        {"cuda": "cuda:0"} if count else {}
    )
    if str(name).lower() not in usable:
        raise InputError(f"there is no device '{name}' here. Choose from: {', '.join(usable)}.")
    return torch.device(usable[str(name).lower()])


def _from_bundle(path: Path, content: Any, model: ModelName, device: torch.device) -> Codec:
    found = bundle.parse(content, path)
    spec = _choose_spec(found.model, model, path, trusted=False)
    network, spec = build_model(spec, found.state_dict, str(path))
    freeze_tables(network, found.state_dict, str(path))
    task = {"type": found.task, "levels": found.levels}
    codec = _built_in(task, network.to(device), found.pad_multiple)
    known = found.model_dump(include={"label", "model", "step", "config"}, exclude_none=True)
    codec.origin = {"source": str(path.absolute()), **known}
    return codec


def _config_of(path: Path, checkpoint: Any, run_code: bool) -> tuple[dict[str, Any], bool]:
    """The config, and whether it may name code: a run's `config.yaml` may, as it does to train."""
    if not is_ours(checkpoint):
        return {}, False
    folder = RunFolder(path.absolute().parent.parent)
    config = checkpoint.get("hparams", {})
    if not all(isinstance(config.get(k), dict) and "type" in config[k] for k in ("model", "task")):
        return {}, False  # it was trained from Python
    if path.absolute().parent != folder.checkpoints or not folder.config.is_file():
        return config, False
    if not run_code and _names_code(stored_config(folder)):
        raise InputError(f"{folder.config} names code to load. If you trust it, add --run-code.")
    own = load_config(folder.config, dry_run=False).data
    if own["model"] != config["model"]:  # a file that was copied in from another run
        return config, False
    search_in(Path.cwd())
    for module in own.get("imports", []):
        try:
            import_object(module, "imports")
        except InputError as error:  # the model need not depend on it
            warn(f"{folder.config}: {error}")
    return own, True


def _task_in(config: Spec, stage: str | None) -> Spec:
    own = config.get("stages", {}).get(stage, {}).get("task") or {}
    own = {"type": own} if isinstance(own, str) else own
    return TASKS.complete(merge(config["task"], own), "task") if own else config["task"]


def _names_code(config: Spec) -> bool:
    tasks = {_task_in(config, stage)["type"] for stage in (None, *config.get("stages", ()))}
    stock = is_registered(config["model"]["type"]) and tasks <= TASKS._builtins.keys()
    return not stock or "imports" in config or "base" in config


def _choose_spec(stored: Spec | None, given: ModelName, path: Path, trusted: bool) -> Spec:
    """One `model` serves many sources, so it yields to a file that names a registered one."""
    named = _as_spec(given)
    if named:
        search_in(Path.cwd())
    if stored is None:
        if named is None:
            raise InputError(
                f"{path} does not say what its architecture is. Add --model with a name such as "
                "bmshj2018-hyperprior, or with your own module.Class."
            )
        return named
    if is_registered(stored["type"]):
        if named and named["type"].lower() != stored["type"].lower():
            warn(f"{path} says that it is a {stored['type']}, so --model does not apply to it")
        return stored
    if named and named["type"].lower() not in stock_models():
        return {**stored, **named}
    if not trusted:
        raise InputError(
            f"{path} needs code that is not part of CompressAI. If you have that code and trust "
            f"it, add --model {shlex.quote(repr(stored['type'])[1:-1])}"
        )
    return stored


def _as_spec(given: ModelName) -> Spec | None:
    if isinstance(given, str):
        is_mapping = given.lstrip().startswith("{")
        given = read_override(f"model={given}").data["model"] if is_mapping else {"type": given}
    if given is not None and not (
        isinstance(given, Mapping) and isinstance(given.get("type"), str)
    ):
        raise InputError("give a name, or a mapping such as {type: my.Codec, N: 64}.", "model")
    return given


def _build(
    spec: Spec, weights: Mapping[str, Tensor], path: Path, device: torch.device
) -> tuple[nn.Module, Spec]:
    network, spec = build_model(spec, weights, str(path))
    make_tables(network, str(path))
    return network.to(device), spec


def _codec_of(task: Spec, models: dict[str, nn.Module], path: Path) -> Codec:
    try:
        return TASKS.build(task, "task", model=next(iter(models.values())), models=models).codec()
    except NotImplementedError:
        raise InputError(f"the task of {path} has no codec() to score. Add one.") from None
