"""Decides which architecture a file holds, and whether the file may name code to import."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compressai_runner.config.components import TASKS
from compressai_runner.config.digests import DIGESTS, agrees
from compressai_runner.config.loading import load_stored
from compressai_runner.config.merging import merge
from compressai_runner.config.reading import read_override
from compressai_runner.config.references import references_in, with_references
from compressai_runner.config.schema import as_spec
from compressai_runner.config.upgrading import upgraded
from compressai_runner.models.weights.architectures import Spec, is_registered, stock_models
from compressai_runner.store import kept_code
from compressai_runner.store.checkpoint import is_ours
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config, stored_digests, stored_settings
from compressai_runner.store.trainer_run import TrainerRun, folder_at
from compressai_runner.support.console import warn
from compressai_runner.support.environment import expanded
from compressai_runner.support.errors import InputError, UntrustedCode
from compressai_runner.user_code.importing import import_object, search_in

#: A registered name, `module.Class`, `file.py:Class`, or a mapping with `type` and arguments.
ModelName = str | Spec | None


def config_of(path: Path, checkpoint: Any, run_code: bool) -> tuple[dict[str, Any], bool]:
    """Return a checkpoint's config, and whether that config is trusted to name code.

    Only the `config.yaml` in a run's own folder is trusted, as it is for training, or else the
    record that a run from Python has in its place. Its `imports` are imported here.
    """
    folder = folder_at(path.absolute().parent.parent)
    if not is_ours(checkpoint):
        is_its_own = isinstance(folder, TrainerRun) and folder.holds(path)
        return stored_settings(folder) if is_its_own else {}, False
    if kept_code.BUILT_FROM in checkpoint:
        return _of_python(path, checkpoint[kept_code.BUILT_FROM], folder, run_code)
    config = checkpoint.get("hparams", {})
    if not all(isinstance(config.get(k), dict) and "type" in config[k] for k in ("model", "task")):
        return {}, False  # it was trained from Python, by an earlier release
    if "task_keys" not in checkpoint:  # it is older than version 3 of a config
        config = upgraded(config)
    if path.absolute().parent != folder.checkpoints or not folder.config.is_file():
        return config, False
    if not run_code and _names_code(stored_config(folder)):
        raise UntrustedCode(f"{folder.config} names code to load. If you trust it, add --run-code.")
    own = load_stored(folder.config).data | stored_digests(folder)
    if not _has_model_of(own, config):  # a file that was copied in from another run
        return config, False
    search_in(Path.cwd())
    if _names_code(own):
        kept_code.search_for_code(folder)
    for module in own.get("imports", []):
        try:
            import_object(expanded(module), "imports")
        except InputError as error:  # the model need not depend on it
            warn(f"{folder.config}: {error}")
    return own, True


def _of_python(
    path: Path, built: Any, folder: RunFolder, run_code: bool
) -> tuple[dict[str, Any], bool]:
    """Do as `config_of` for a run from Python, whose config has only what could be worked out."""
    config = dict(built) if isinstance(built, dict) else {}
    specs = [config[key] for key in ("model", "task") if key in config]
    if not all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in specs):
        raise InputError(f"{path} has no valid '{kept_code.BUILT_FROM}'.")
    is_in_run = path.absolute().parent == folder.checkpoints and folder.record_file.is_file()
    if not is_in_run or folder.read_record().get(kept_code.BUILT_FROM) != built:
        return config, False
    config["name"] = folder.record["name"]
    if "model" not in config:
        return config, False
    if _names_code({"task": {"type": "image"}} | config):
        if not run_code:
            raise UntrustedCode(
                f"{folder.path} names code to load. If you trust it, add --run-code."
            )
        for kind in kept_code.code_named_in(config):
            if file := kept_code.lost_excerpt(folder, kind):
                warn(f"{file}, the run's copy of its code, is missing or has been edited")
                return {key: config[key] for key in ("name", "task") if key in config}, False
        search_in(Path.cwd())
        kept_code.search_for_code(folder)
    return config, True


def _has_model_of(own: Spec, other: Spec) -> bool:
    """Return whether two configs name one model. Either may have a value for a reference."""
    pairs = (own, other), (other, own)
    return any(agrees(a["model"], b["model"], a.get(DIGESTS, {})) for a, b in pairs)


def task_in(config: Spec, stage: str | None) -> Spec:
    """Return the task's spec for a stage: the config's own, with that stage's changes merged in."""
    if not (own := config.get("stages", {}).get(stage, {}).get("task")):
        return config["task"]
    return TASKS.complete(as_spec(merge(dict(config), {"task": own})["task"]), "task")


def models_in(config: Spec, stage: str | None) -> dict[str, Spec]:
    """Return the specs of a stage's further models, by name."""
    own = config.get("stages", {}).get(stage, {}).get("models", {})
    models = merge(dict(config), {"models": own}).get("models", {})
    return {name: as_spec(spec) for name, spec in models.items()}


def _names_code(config: Spec) -> bool:
    tasks = {task_in(config, stage)["type"] for stage in (None, *config.get("stages", ()))}
    stock = is_registered(config["model"]["type"]) and tasks <= TASKS.builtins.keys()
    return not stock or "imports" in config or "base" in config


def choose_spec(
    stored: Spec | None, given: ModelName, path: Path, trusted: bool, config: Spec
) -> Spec:
    """Choose between the architecture that a file records and the one that the user gave.

    A registered architecture in the file wins, because one `--model` applies to all sources.
    """
    named = as_named(given)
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
        referring = {path.partition(".")[0] for path, _ in references_in(stored)}
        return {
            **stored,
            **{key: value for key, value in (named or {}).items() if key in referring},
        }
    if named and named["type"].lower() not in stock_models():
        return {**stored, **named}
    if not trusted:
        raise InputError(
            f"{path} needs code that is not part of CompressAI. If you have that code and trust "
            f"it, add {_options_for(stored, config)}"
        )
    return stored


def _options_for(spec: Spec, config: Spec) -> str:
    """Return the options that name a stored model's code, as far as its config tells them."""
    imports = config.get("imports") if isinstance(config.get("imports"), list) else []
    options = [option("--import", str(module)) for module in imports or ()]
    if "." in spec["type"]:
        return " ".join([*options, option("--model", spec["type"])])
    return " ".join(options) or f"--import with the file that registers {spec['type']!r}"


def option(flag: str, value: str) -> str:
    """Return a flag with its value, escaped so that it is safe to print and to paste."""
    printable = value if value.isprintable() else repr(value)[1:-1]
    return f"{flag} {shlex.quote(printable)}"


def as_named(given: ModelName) -> Spec | None:
    """Return the model that the user names as a spec, in which `${env:NAME}` stays a reference."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        layer = read_override(f"model={given}")
        given = with_references(layer.data, layer.references)["model"]
    elif isinstance(given, str):
        given = {"type": given}
    has_type = isinstance(given, Mapping) and isinstance(given.get("type"), str)
    if given is not None and not has_type:
        raise InputError("give a name, or a mapping such as {type: my.Codec, N: 64}.", "model")
    return given
