"""Turns a config into a run. This is the only module that sees the whole config."""

import gc
import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from compressai_runner.config.components import LOGGERS, RUNNERS
from compressai_runner.config.difference import differences
from compressai_runner.config.digests import DIGESTS
from compressai_runner.config.loading import Config, load_stored, located, stages_of
from compressai_runner.config.recording import digests_of, recorded_yaml
from compressai_runner.config.references import is_reference
from compressai_runner.config.schema import Settings
from compressai_runner.runners.session import FromConfig
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import label_of, stored_config, stored_digests
from compressai_runner.store.stored_defaults import with_stored_defaults
from compressai_runner.support.console import warn
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import write_text
from compressai_runner.tasks.declaration import medium_in
from compressai_runner.training.checkpoints.source_changes import parts_of
from compressai_runner.training.checkpoints.stage import Stage
from compressai_runner.user_code.identity import Parts
from compressai_runner.user_code.importing import import_listed, search_in


def run_config(config: Config) -> Any:
    """Start, resume or extend the run that a config describes.

    Args:
        config: What `load_config` returned.

    Returns:
        The runner, with its `model` and `results`. For a run with stages, the last stage's.

    Raises:
        InputError: If a setting cannot be used, or the folder holds a run with other settings.
        RunError: If the run has started and cannot go on.
    """
    return run_checked(config, {})


def run_checked(
    config: Config, code: Mapping[str, str | None], callbacks: Mapping[str, Any] | None = None
) -> Any:
    """As `run_config`, but refuse a stage whose code has another digest than the one in `code`.

    `callbacks` are added to the config's own.
    """
    for reference in config.references:  # another process may have read the config
        reference.keep_private()
    cure = (
        f"Give this one another name (name=...); init_from={config.folder} takes the weights.\n"
        f"To go on with that run as it was, use --config {config.folder}/config.yaml."
    )
    config = with_stored_defaults(config)
    check_same_run(config, cure)
    _check_weights(config)
    optimizers = [name for name, spec in config.data["optimizers"].items() if spec]
    if optimizers == ["aux"] and "stages" not in config.data:
        warn("the only optimiser is `aux`, so nothing but the quantiles is trained")
    _check_one_format(config)
    (first, first_part), *later = stages = _stages(config)
    try:
        for stage, part in later:  # find their faults before the first trains
            run_stage(config, part, stage, check_only=True)
    except InputError:
        run_stage(config, first_part, first, check_only=True)  # its own fault is named first
        raise
    for stage, part in stages:
        runner: Any = None  # the stage before may hold most of a GPU
        runner = run_stage(config, part, stage, callbacks, code=code)
    if runner.engine.is_main_process and has_other_label(config):
        update_names(config)
    return runner


def has_other_label(config: Config) -> bool:
    """Return whether the config's run is stored under another `label`."""
    (folder := RunFolder(config.folder)).read_record()
    return label_of(folder, stored_config(folder)) != config.data.get("label")


def update_names(config: Config) -> None:
    """Give a stored run the config's `label`, and bring its name and history in Aim up to date."""
    folder = RunFolder(config.folder)
    with folder.claimed():
        folder.note(label=config.data.get("label"))
        if spec := aim_logger_of(config.data):
            logger = LOGGERS.build(spec, "loggers.aim")
            try:
                logger.log_status(folder.record, SimpleNamespace(folder=folder))
            finally:
                logger.close_log()


def aim_logger_of(data: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the settings of a config's Aim logger, with its repo and name, if it has one."""
    if not (spec := data["loggers"].get("aim")) or spec["type"] != "aim":
        return None
    name = f"{data['label']}: {data['name']}" if "label" in data else data["name"]
    return {"repo": data["root"], "name": name} | spec


def check_config(config: Config) -> dict[str, Parts]:
    """Put each stage through the preflight checks, and return its parts. Nothing is written."""
    found = {}
    for stage, part in _stages(config):
        runner = run_stage(config, part, stage, check_only=True)
        found[stage.name or ""] = parts_of(runner.run_components, runner)
    return found


def _stages(config: Config) -> list[tuple[Stage, Config]]:
    """List the stages to run, each with its settings. Scoring uses the one that was reached."""
    parts = stages_of(config)
    if not parts or config.data["phase"] == "infer":
        reached = RunFolder(config.folder).read_record().get("stage", "")
        return [(Stage(), parts.get(reached, config))]
    runners = [part.data["runner"]["type"] for part in parts.values()]
    return [
        (Stage(name, n, n == len(parts) - 1, n > 0 and runners[n] != runners[n - 1]), parts[name])
        for n, name in enumerate(parts)
    ]


def run_stage(
    whole: Config,
    part: Config,
    stage: Stage,
    callbacks: Mapping[str, Any] | None = None,
    check_only: bool = False,
    code: Mapping[str, str | None] | None = None,
) -> Any:
    """Run one stage of the config `whole`, and return its runner.

    `part` holds the stage's settings, and `callbacks` are added to its own. With `check_only`, it
    stops after the preflight checks. `code` is that of `run_checked`.
    """
    data = part.data
    search_in(Path.cwd(), whole.file.parent)
    if stage.name:
        gc.collect()
    with blaming(stage.name and f"stage {stage.name}"), located(part.origins):
        import_listed(data)
        runner = RUNNERS.build(data["runner"], "runner")
        if not hasattr(runner, "infer_step") or not hasattr(runner, "results"):
            raise InputError("it must subclass compressai_runner.CompressionRunner.", "runner")
        loggers = dict(data["loggers"])
        if aim := aim_logger_of(data):
            loggers["aim"] = aim
        runner.train(
            model={"model": data["model"], **data["models"]} if "models" in data else data["model"],
            task=data["task"],
            loaders=data["loaders"],
            optimizer=data["optimizers"],
            scheduler=data["schedulers"],
            callbacks={"_config": _KeepConfig(whole), **data["callbacks"], **(callbacks or {})},
            loggers=loggers,
            engine=data["engine"],
            seed=data["seed"],
            num_epochs=data.get("epochs", 1),
            logdir=whole.folder,
            hparams=whole.data,
            from_config=FromConfig(stage, check_only, code or {}, whole.references),
            dry_run=False,  # a dry run's config is shrunk already
            **{key: data.get(key) for key in Settings.model_fields},
        )
    return runner


def _check_one_format(config: Config) -> None:
    """Refuse stages whose peaks differ, since the run's PSNR would jump between them."""
    formats = {name: medium_in(part).samples for name, part in stages_of(config).items()}
    for (earlier, before), (name, now) in itertools.pairwise(formats.items()):
        if now != before:
            found = f"it takes {now}, and stage {earlier} takes {before}."
            raise InputError(
                f"{found} Set channels and peak outside `stages`.", f"stages.{name}.task"
            )


def _check_weights(config: Config) -> None:
    data = config.data
    if RunFolder(config.folder).last.exists() or data.keys() & {"init_from", "load_from"}:
        return
    if data["phase"] == "infer":
        raise InputError(
            f"{config.folder} has no checkpoint to score. Check `name`, or give init_from."
        )
    if not any(name.startswith("train") for name in data["loaders"]):
        warn("there is no training loader and no init_from, so the model is scored as initialised")


def check_same_run(config: Config, cure: str) -> None:
    """Raise `InputError` if the config's folder holds a run with other settings, and list them."""
    folder = RunFolder(config.folder)
    if not folder.read_record() or not folder.has_results:
        return
    if not folder.config.exists():
        raise InputError(f"{folder.path} holds a run that has no config.yaml. Use another name.")
    stored = load_stored(folder.config)
    stored = replace(stored, data=stored.data | stored_digests(folder))
    if changes := differences(stored, config, folder.record.get("stage")):
        heading = f"{config.folder} holds a run with other settings:"
        if any(map(is_reference, changes)):
            cure += "\nThat run needs its variables to be set as they were then."
        raise InputError("\n  ".join([heading, *changes]) + f"\n{cure}")


class _KeepConfig:
    """Writes `config.yaml` once the folder is locked, and notes the folders to import code from."""

    order = 0
    adds_metrics = False

    def __init__(self, config: Config) -> None:
        self._data, self.references = config.data, config.references
        self._code_folders = without_values([str(Path.cwd()), str(config.file.resolve().parent)])

    def on_experiment_start(self, runner: Any) -> None:
        folder = runner.folder
        if folder and not (self._data["phase"] == "infer" and folder.config.exists()):
            if digests := digests_of(self._data, self.references):
                folder.note(**{DIGESTS: digests})
            write_text(folder.config, recorded_yaml(self._data, self.references))
            earlier = folder.record.get("code_folders", [])
            folder.note(code_folders=list(dict.fromkeys([*self._code_folders, *earlier])))
