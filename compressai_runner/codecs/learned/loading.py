"""Opens a run, a checkpoint or a bundle as a Codec."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned import bundle
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.model_spec import ModelName, choose_spec, config_of, task_in
from compressai_runner.codecs.learned.sizes import check_model
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.config.components import TASKS
from compressai_runner.media.kinds import medium_of_task
from compressai_runner.models.architectures import Spec, build_model, is_registered, is_video_model
from compressai_runner.models.tables import freeze_tables, make_tables
from compressai_runner.store.checkpoint import is_ours, read_checkpoint, weights_in
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.devices import choose_device
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path
from compressai_runner.support.secrets import redact_tree


def load_bundle(path: str | Path, *, model: ModelName = None, device: str = "auto") -> Codec:
    """Open a bundle that `export` wrote, and return its codec.

    It imports no code that the bundle names. So a bundle of your own class opens only if `model`
    names that class, or if the class is registered already.

    Args:
        path: The bundle's file.
        model: Your own model class, as `module.Class`, `file.py:Class`, or a mapping of `type` and
            arguments. CompressAI's architectures do not need it.
        device: Where the model runs: `auto`, `cpu`, `cuda` or `cuda:N`. If a coded file will be
            decoded on another machine, use `cpu` on both sides.

    Returns:
        The codec, ready to `encode` and `decode`. A variable-rate one encodes at its middle level,
            and its `at(level)` returns a codec for another level.

    Raises:
        InputError: If the file is missing, damaged, from a newer release or not a bundle, if it
            needs code that `model` does not name, or if the device cannot be used.
    """
    path = typed_path(path)
    if not path.is_file():
        raise InputError(f"there is no bundle {path}. Make one with `compressai-runner export`.")
    if not bundle.is_bundle(content := read_checkpoint(path)):
        raise InputError(f"{path} is not a bundle. Make one of it with `compressai-runner export`.")
    codec = _from_bundle(path, content, model, choose_device(device))
    codec.warns_if_unchecked = True
    return codec


def load_codec(
    path: Path,
    model: ModelName = None,
    device: str = "auto",
    pad_multiple: int | None = None,
    run_code: bool = True,
) -> Codec:
    """Open a checkpoint, a bundle, or a run's folder, which means its `last.pt`.

    Without `run_code`, a run whose config names code to import is refused.
    """
    if path.is_dir():
        if not RunFolder(path).last.is_file():
            raise InputError(f"{path} has no checkpoints/last.pt. Name a run's folder, or a file.")
        path = RunFolder(path).last
    target, checkpoint = choose_device(device), read_checkpoint(path)
    if bundle.is_bundle(checkpoint):
        return _from_bundle(path, checkpoint, model, target)
    states = weights_in(checkpoint, path)
    config, trusted = config_of(path, checkpoint, run_code)
    main = "model" if "model" in states else next(iter(states))
    spec = choose_spec(config.get("model"), model, path, trusted)
    network, spec = _build(spec, states[main], path, target)
    task: Spec = {"type": "video" if is_video_model(network) else "image"}
    task = task_in(config, checkpoint.get("stage", {}).get("name")) if config else task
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
    """Build a built-in task's codec without building the task, whose `loss` may name code."""
    medium = medium_of_task(task)
    multiple = pad_multiple or task.get("pad_multiple", medium.pad_multiple)
    if task["type"] == "video":
        return LearnedVideoCodec(network, multiple, medium)
    if task["type"] == "variable_rate":
        return VariableRateCodec(network, multiple, task.get("levels"))
    return LearnedCodec(network, multiple, medium)


def _from_bundle(path: Path, content: Any, model: ModelName, device: torch.device) -> LearnedCodec:
    found = bundle.parse(content, path)
    spec = choose_spec(found.model, model, path, trusted=False)
    network, spec = build_model(spec, found.state_dict, str(path))
    freeze_tables(network, found.state_dict, str(path))
    task = {"type": found.task, "levels": found.levels}
    codec = _built_in(task, network.to(device), found.pad_multiple)
    known = found.model_dump(include={"label", "model", "step", "config"}, exclude_none=True)
    codec.origin = {"source": str(path.absolute()), **known}
    return codec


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
