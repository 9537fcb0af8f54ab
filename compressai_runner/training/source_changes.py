"""Finds a run's code, and compares it with the code that trained the checkpoint it starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.store import kept_code
from compressai_runner.store.checkpoint import is_ours
from compressai_runner.support.console import listed, warn
from compressai_runner.support.errors import InputError
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.stage import Stage
from compressai_runner.training.start import Start
from compressai_runner.user_code import identity
from compressai_runner.user_code.identity import Parts


def parts_of(runner: Runner) -> Parts:
    """Return the objects whose code decides what the run computes."""
    task, criterion, main = getattr(runner, "task", None), runner.criterion, runner.model_module
    criteria = criterion.values() if isinstance(criterion, dict) else [criterion]
    parts = identity.model_parts(main, runner._assembly.factory)
    parts |= {"task": [task], "loss": [*criteria, getattr(task, "criterion", None)]}
    parts["runner"] = [runner]
    # A user's task may code with the further models. A built-in one only trains with them.
    is_built_in = is_of_this_package(type(task))
    parts["loss" if is_built_in else "task"] += [m for m in runner.models.values() if m is not main]
    return parts


def source_texts(runner: Runner, *others: Any) -> dict[str, bytes]:
    """Return the user's files behind the run's parts and these other objects, by import path."""
    objects = [each for part in parts_of(runner).values() for each in part]
    return identity.texts_of(identity.own_files(*objects, *others))


def facts(runner: Runner, start: Start) -> dict[str, Any]:
    """Return what a checkpoint says of its code."""
    hashes = {path: kept_code.file_digest(text) for path, text in source_texts(runner).items()}
    return {"sources": hashes, kept_code.KEY: start.code.model_dump()}


def with_code(
    runner: Runner, start: Start, stage: Stage, checked: Mapping[str, str | None]
) -> Start:
    """Add the run's code to its start. Weights that will not train on must have kept theirs.

    `checked` has the digests that a sweep has compared with those of its other members, by stage.
    """
    parts = parts_of(runner)
    now, checkpoint = identity.code_of(parts), start.checkpoint
    if checked.get(stage.name or "", now.digest) != now.digest:
        raise InputError("its code was edited after the sweep had started. Undo that edit.")
    if not is_ours(checkpoint) or (start.kind == "init_from" and runner._trains):
        return replace(start, code=now)
    path = start.path or Path()
    then = kept_code.code_in(checkpoint, path, parts)
    if start.kind == "finished" or (not runner._trains and hasattr(runner, "task")):
        if files := then.changed_files(now, kept_code.SCORING):
            cure = "train under another name" if runner._trains else kept_code.USE_THE_FLAG
            raise kept_code.refusal(checkpoint, path, files, cure)
        return replace(start, code=then)
    is_new_stage = checkpoint.get("stage", {}).get("name") != stage.name
    files = then.changed_files(now, ("model", "factory") if is_new_stage else None)
    return replace(start, code=then.followed_by(now), changed_files=files)


def report_changes(runner: Runner, files: Sequence[str]) -> None:
    """Warn of the files that differ from a checkpoint's and, if the run trains, record them."""
    if not (files := list(files)):
        return
    warn(
        f"{listed(files)} {'have' if files[1:] else 'has'} changed since step {runner.step} was "
        "saved. The run goes on with the new code, and shares no curve with runs of one code"
    )
    changes = runner._status.facts["source_changes"]
    is_known = any((each["step"], each["files"]) == (runner.step, files) for each in changes)
    if runner._trains and runner.folder and not is_known:
        change = {"attempt": runner.folder.record["attempt"], "step": runner.step, "files": files}
        runner._status.update(source_changes=[*changes, change])
