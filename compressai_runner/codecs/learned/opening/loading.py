"""Opens a run, a checkpoint or a bundle as a Codec."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.coding.coders import coder_named
from compressai_runner.codecs.learned.formats import bundle, bundle_file, bundled_code, findings
from compressai_runner.codecs.learned.image import LearnedCodec
from compressai_runner.codecs.learned.intra import Intra
from compressai_runner.codecs.learned.objective import objective_of
from compressai_runner.codecs.learned.opening.model_spec import (
    ModelName,
    choose_spec,
    config_of,
    models_in,
    task_in,
)
from compressai_runner.codecs.learned.opening.variables import Variables
from compressai_runner.codecs.learned.search.settings import searching
from compressai_runner.codecs.learned.trials.range_check import check_range
from compressai_runner.codecs.learned.trials.sizes import check_model
from compressai_runner.codecs.learned.variable_rate import VariableRateCodec
from compressai_runner.codecs.learned.video import LearnedVideoCodec
from compressai_runner.config.components import MODELS, TASKS
from compressai_runner.config.merging import merge
from compressai_runner.config.references import references_in
from compressai_runner.config.schema import Names
from compressai_runner.config.signatures import convert
from compressai_runner.curves.of_runs.ruin import check_last, last_of
from compressai_runner.models.video.interface import is_video_model
from compressai_runner.models.weights.architectures import Spec, build_model, is_registered
from compressai_runner.models.weights.choosing import Candidates
from compressai_runner.models.weights.own_keys import keys_in, set_own_keys
from compressai_runner.models.weights.tables import freeze_tables, make_tables
from compressai_runner.store import kept_code
from compressai_runner.store.checkpoint import is_ours, weights_in
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import warn
from compressai_runner.support.devices import choose_device
from compressai_runner.support.errors import InputError, UntrustedCode, blaming
from compressai_runner.support.files import typed_path
from compressai_runner.support.secrets import redact_tree
from compressai_runner.user_code.identity import CodeId, Parts, code_of, model_parts
from compressai_runner.user_code.reach import short_digest

#: What the label of a codec ends in, if its code is not the one that trained it.
EDITED = " (edited code)"
# A bundle opens without the tasks, whose imports would slow down `encode` and `decode`.
_BUNDLED = {kind.task_type: kind for kind in (LearnedCodec, VariableRateCodec, LearnedVideoCodec)}


def load_bundle(
    path: str | Path,
    *,
    model: ModelName = None,
    device: str = "auto",
    run_code: bool = False,
    coder: str | None = None,
    search: int | None = None,
    lmbda: float | None = None,
    distortion: str | Mapping[str, Any] | None = None,
) -> Codec:
    """Open a bundle that `export` wrote, and return its codec.

    It imports no code that the bundle names. So a bundle of your own class opens only if `model`
    names that class, if the class is registered already, or if the bundle holds the class's code
    and `run_code` is set.

    Args:
        path: The bundle's file.
        model: Your own model class, as `module.Class`, `file.py:Class`, or a mapping of `type` and
            arguments. CompressAI's architectures do not need it.
        device: Where the model runs: `auto`, `cpu`, `cuda` or `cuda:N`.
        run_code: Whether to run the source files in a bundle that was exported with its code. They
            can do anything that you can, so set it only if you trust the sender.
        coder: How to encode. `portable`, the default, writes files that decode on other machines.
            `fast` stays in float32, and `own` runs the model's code as it is. Each decodes the
            files of all three.
        search: The steps for which `encode` searches for each image's latents. By default, none.
        lmbda: The search's lambda. By default, the run's, which an older bundle does not record.
        distortion: The search's distortion, as in a task. By default, the run's, or else `mse`.

    Returns:
        The codec, ready to `encode` and `decode`. A variable-rate one encodes at its middle level,
            and its `at(level)` returns a codec for another level.

    Raises:
        InputError: If the file is missing, damaged, from a newer release or not a bundle, if it
            needs code that `model` does not name or that was edited since the export, or if the
            device cannot be used.
    """
    path, coder = typed_path(path), coder_named(coder)
    if not path.is_file():
        raise InputError(f"there is no bundle {path}. Make one with `compressai-runner export`.")
    if not bundle.is_bundle(content := bundle_file.read(path)):
        raise InputError(f"{path} is not a bundle. Make one of it with `compressai-runner export`.")
    codec = _from_bundle(path, content, model, choose_device(device), run_code)
    codec.warns_if_unchecked = True
    return searching([codec.using(coder or "portable")], search, lmbda, distortion)[0]


def load_codec(
    path: Path,
    model: ModelName = None,
    *,
    device: str = "auto",
    task: Spec | None = None,
    weights_key: str | None = None,
    run_code: bool | None = None,
    weights_skip: Sequence[str] | None = None,
    edited_code: bool = False,
) -> Codec:
    """Open a checkpoint, a bundle, or a run's folder, which means its `last.pt` unless ruined.

    `task` has keys to merge over the source's task. By default, a run's config may name code to
    import, and a bundle's own code is refused. `run_code` allows both, or refuses both. Code that
    is not the one that trained the weights is refused, unless `edited_code` is set.
    """
    if is_folder := path.is_dir():
        if not (last := last_of(path)).is_file():
            missing = f"checkpoints/{last.name}"
            raise InputError(f"{path} has no {missing}. Name a run's folder, or a file.")
        path = last
    target, checkpoint = choose_device(device), bundle_file.read(path)
    if bundle.is_bundle(checkpoint):
        codec: Codec = _from_bundle(path, checkpoint, model, target, bool(run_code), edited_code)
        own = codec.describe()
        if ignored := [key for key, value in (task or {}).items() if own.get(key) != value]:
            warn(f"{path} is a bundle, which keeps its own {', '.join(ignored)}")
        return codec
    if ours := is_ours(checkpoint):
        check_last(path, checkpoint, is_named=not is_folder)
        weights_key = None
    states = weights_in(checkpoint, path)
    config, trusted = config_of(path, checkpoint, run_code is not False)
    main = "model" if "model" in states else next(iter(states))
    spec = choose_spec(config.get("model"), model, path, trusted, config)
    skip = convert(weights_skip or [], Names, "weights_skip")
    variables = Variables(path, config, trusted or bool(run_code), model)
    saved = Candidates(states[main], str(path), weights_key, skip=skip)
    network, built = _build(variables.filled(spec, "model"), saved, target)
    set_own_keys(network, keys_in(checkpoint))
    spec = {**built, **{key: spec[key] for key in built if any(references_in(spec.get(key)))}}

    stored: Spec = {"type": "video" if is_video_model(network) else "image"}
    stage = checkpoint.get("stage", {}).get("name") if ours else None
    if "task" in config:
        stored = task_in(config, stage)
    changed = _changed(stored, task or {}, path)
    factory = MODELS.resolve(spec["type"], "model")
    parts = model_parts(network, factory)
    if TASKS.is_built_in(changed["type"]):
        coding = {k: v for k, v in changed.items() if k not in ("loss", "intra")}
        coding = dict(variables.filled(coding, "task"))
        kept = checkpoint.get("parts", {}).get("task", {}).get("intra") if ours else None
        if task and "intra" in task:  # whole, since a stored one might name code
            coding["intra"] = task["intra"]
        elif kept and changed["type"] == "video":
            may_run = run_code or (trusted and run_code is None)
            coding["intra"] = _intra(path, kept, target, bool(may_run), edited_code)
        kind: Any = TASKS.resolve(changed["type"], "task")  # built, it might load a loss's code
        codec = kind.codec_for(network, coding, trained_so=changed["type"] == stored["type"])
    elif trusted or changed["type"] != stored["type"]:  # the user has named that code
        models = {main: network}
        if trusted:
            for name, other in models_in(config, stage).items():
                other = variables.filled(other, f"models.{name}")
                models[name], _ = _build(other, Candidates(states[name], str(path)), target)
        own_task = TASKS.build(
            variables.filled(changed, "task"), "task", model=network, models=models
        )
        try:
            codec = own_task.codec()
        except NotImplementedError:
            raise InputError(f"the task of {path} has no codec() to score. Add one.") from None
        parts["task"] = [own_task, *list(models.values())[1:]]
    else:
        raise InputError(
            f"{path} was trained by the task {stored['type']!r}, whose code a checkpoint alone may "
            "not load. Name the file in its run's folder, or export a bundle from there."
        )

    is_known, source = is_registered(spec["type"]), str(path.absolute())
    given = {"task": task, "weights_key": weights_key, "weights_skip": skip}
    if model and not (trusted or is_known):
        given["model"] = spec
    origin = {
        "source": f"{spec['type']}:{source}" if is_known and not config else source,
        "label": config.get("name", spec["type"]),
        "model": redact_tree(spec),
        "options": redact_tree({key: value for key, value in given.items() if value}) or None,
        "step": checkpoint["step"] if ours else None,
        "config": redact_tree(checkpoint.get("given", config) if ours else config) or None,
    }
    trained = kept_code.code_in(checkpoint, path, parts) if ours else None
    codec.origin = _with_code(origin, trained, parts, checkpoint, path, edited_code)
    if isinstance(codec, LearnedCodec):
        check_model(codec, str(path))
        if "task" not in config:  # which says how its weights were trained
            check_range(codec, str(path), "Add --task '{{pixel_range: {}}}'.")
        codec.factory = factory
        keys = {**stored, **(_given_task(path) if "given" in checkpoint else {}), **(task or {})}
        of_levels = codec.control.lambdas if isinstance(codec, VariableRateCodec) else None
        codec.objective = objective_of(keys, of_levels, checkpoint if ours else {})
    return codec


def _given_task(path: Path) -> Spec:
    """Return the task's keys that a run from Python recorded. A criterion counts as its `loss`."""
    folder = RunFolder(path.absolute().parent.parent)
    if path.absolute().parent != folder.checkpoints or not folder.record_file.is_file():
        return {}
    given = folder.read_record().get("given", {})
    return {"loss": given.get("criterion")} | given.get("task", {})


def _with_code(
    origin: dict[str, Any],
    trained: CodeId | None,
    parts: Parts,
    content: Any,
    path: Path,
    edited_code: bool,
) -> dict[str, Any]:
    """Complete an origin with its `code`. Edited code is refused, or else marked as such."""
    now = code_of(parts)
    if trained and (files := trained.changed_files(now)):
        if not edited_code:
            raise kept_code.refusal(content, path, files, kept_code.USE_THE_FLAG)
        origin = origin | {
            "label": (origin["label"] or path.stem).removesuffix(EDITED) + EDITED,
            "options": (origin.get("options") or {}) | {"edited_code": True},
            "code": short_digest(f"{trained.digest} scored with {now.parts}"),
            "edited_code": files,
        }
    elif trained and "task" in now.parts and "task" not in trained.parts:
        trained = trained.followed_by(now)
    origin = origin | {"code": origin.get("code") or (trained or now).digest}
    return {key: value for key, value in origin.items() if value is not None}


def _changed(task: Spec, changes: Spec, path: Path) -> Spec:
    """Merge a command's changes over a task. A task of the user's own keeps its padding."""
    if not changes:
        return task
    is_built_in = TASKS.is_built_in(changes.get("type", task["type"]))
    if ignored := [key for key in changes if key.startswith("pad_") and not is_built_in]:
        warn(f"{path} has a task of its own, which keeps its {', '.join(ignored)}")
    kept = {key: value for key, value in changes.items() if key not in ignored}
    return TASKS.complete(merge(dict(task), kept), "task")


def _from_bundle(
    path: Path,
    content: Any,
    model: ModelName,
    device: torch.device,
    run_code: bool,
    edited_code: bool = False,
) -> LearnedCodec:
    found = bundle.parse(content, path)
    if found.code and run_code:
        spec: Spec = {**found.model, "type": bundled_code.load(found.code, path)}
    elif found.code and not (model or is_registered(found.model["type"])):
        raise UntrustedCode(
            f"{path} holds the code of its model, which could do anything that you can. If you "
            "trust its sender, add --run-code."
        )
    else:
        spec = choose_spec(found.model, model, path, False, found.config or {})
    spec = Variables(path, found.config or {}, run_code, model).filled(spec, "model")
    network, _ = build_model(spec, Candidates(found.state_dict, str(path)))
    freeze_tables(network, found.state_dict, str(path))
    intra = found.intra and _intra(path, content["intra"], device, run_code, edited_code)
    keys = found.whole_task() | {"intra": intra}
    with blaming(path):
        codec = _BUNDLED[found.task].from_task(network.to(device), keys)
    codec.factory, codec.objective = MODELS.resolve(spec["type"], "model"), found.objective
    known = found.model_dump(include={"label", "model", "step", "config"})
    origin = {"source": str(path.absolute()), **known, "code": found.code_digest}
    # The code in a bundle is the one that it was exported with.
    trained = None if found.code and run_code else found.trained_code
    parts = model_parts(network, codec.factory)
    codec.origin = _with_code(origin, trained, parts, content, path, edited_code)
    is_same_code = codec.origin.get("code") == found.code_digest
    is_same = is_same_code and {**spec, "type": found.model["type"]} == found.model
    if is_same and found.findings and found.findings.releases == findings.releases():
        try:
            codec.take(found.findings)
        except AttributeError:
            raise InputError(f"{path} has no valid 'findings'. Export it again.") from None
    return codec


def _intra(
    path: Path, content: Any, device: torch.device, run_code: bool, edited_code: bool
) -> Intra:
    """Open the intra codec that a file holds. Only a trusted file may name its code."""
    if not (isinstance(content, dict) and bundle.is_bundle(content)):
        raise InputError(f"{path} has no valid 'intra'. Export it again.")
    spec = bundle.parse(content, path).model
    if not (run_code or is_registered(spec["type"])):
        raise UntrustedCode(
            f"the intra codec in {path} is {spec['type']!r}, which could do anything that you can. "
            "If you trust the file, add --run-code."
        )
    named = None if is_registered(spec["type"]) else spec
    return Intra(_from_bundle(path, content, named, device, run_code, edited_code))


def _build(spec: Spec, saved: Candidates, device: torch.device) -> tuple[nn.Module, Spec]:
    network, spec = build_model(spec, saved)
    make_tables(network, saved.source)
    return network.to(device), spec
