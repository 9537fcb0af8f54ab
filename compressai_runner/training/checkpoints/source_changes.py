"""Finds a run's code, and compares it with the code that trained the checkpoint it starts from."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.store import kept_code
from compressai_runner.store.checkpoint import is_ours
from compressai_runner.support.errors import InputError
from compressai_runner.training.checkpoints.stage import Stage
from compressai_runner.training.checkpoints.start import Start
from compressai_runner.training.components import Components
from compressai_runner.user_code import identity
from compressai_runner.user_code.identity import Parts


def parts_of(components: Components, runner: object) -> Parts:
    """Return the objects whose code decides what the run computes."""
    task, criterion, main = components.task, components.criterion, components.main_model
    criteria = criterion.values() if isinstance(criterion, dict) else [criterion]
    parts = identity.model_parts(main, components.factory)
    parts |= {"task": [task], "loss": [*criteria, getattr(task, "criterion", None)]}
    parts["runner"] = [runner]
    # A user's task may code with the further models. A built-in one only trains with them.
    further = [model for model in components.models.values() if model is not main]
    parts["loss" if is_of_this_package(type(task)) else "task"] += further
    return parts


def source_texts(parts: Parts, *others: Any) -> dict[str, bytes]:
    """Return the user's files behind the run's parts and these other objects, by import path."""
    objects = [*(each for part in parts.values() for each in part), *others]
    return identity.texts_of(identity.own_files(*objects)) | identity.notebook_texts(*objects)


def facts(parts: Parts, start: Start) -> dict[str, Any]:
    """Return what a checkpoint says of its code."""
    hashes = {path: kept_code.file_digest(text) for path, text in source_texts(parts).items()}
    return {"sources": hashes, kept_code.KEY: start.code.model_dump()}


def with_code(
    components: Components,
    parts: Parts,
    start: Start,
    stage: Stage,
    checked: Mapping[str, str | None],
) -> Start:
    """Add the run's code to its start. Weights that will not train on must have kept theirs.

    `checked` has the digests that a sweep has compared with those of its other members, by stage.
    """
    now, checkpoint, trains = identity.code_of(parts), start.checkpoint, components.trains
    if checked.get(stage.name or "", now.digest) != now.digest:
        raise InputError("its code was edited after the sweep had started. Undo that edit.")
    if not is_ours(checkpoint) or (start.kind == "init_from" and trains):
        return replace(start, code=now)
    path = start.path or Path()
    then = kept_code.code_in(checkpoint, path, parts)
    if start.kind == "finished" or (not trains and components.task is not None):
        if files := then.changed_files(now, kept_code.SCORING):
            cure = "train under another name" if trains else kept_code.USE_THE_FLAG
            raise kept_code.refusal(checkpoint, path, files, cure)
        return replace(start, code=then)
    is_new_stage = checkpoint.get("stage", {}).get("name") != stage.name
    files = then.changed_files(now, ("model", "factory") if is_new_stage else None)
    return replace(start, code=then.followed_by(now), changed_files=files)
