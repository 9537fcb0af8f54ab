"""Decides how a run starts: afresh, from other weights, from a checkpoint, or not at all.

For a run from a config, `experiment.check_same_run` has refused changed settings before this. For
one from Python, `check_same_settings` does so after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from compressai_runner.config.difference import differences
from compressai_runner.config.loading import Config
from compressai_runner.config.schema import Settings
from compressai_runner.curves.of_runs.ruin import check_last, last_of
from compressai_runner.store.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    is_ours,
    read_checkpoint,
)
from compressai_runner.store.checkpoint_format import has_ended
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.environment import without_values
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import typed_path
from compressai_runner.training.checkpoints.stage import Stage
from compressai_runner.training.state import RunState
from compressai_runner.user_code.identity import CodeId


@dataclass(frozen=True)
class Start:
    """How a run starts, and from which checkpoint.

    - `fresh`: from the models as they were built.
    - `init_from`: from a checkpoint's weights alone.
    - `load_from`: from all the state of another run.
    - `resume`: from all the state of this run.
    - `finished`: not at all, since this run or stage has ended.
    """

    kind: Literal["fresh", "init_from", "load_from", "resume", "finished"] = "fresh"
    path: Path | None = None
    checkpoint: Checkpoint = field(default_factory=dict)
    #: Later checkpoints of this run that could not be read.
    damaged: tuple[Path, ...] = ()
    #: Whether it is an earlier checkpoint of this run, since last.pt is damaged or missing.
    fell_back: bool = False
    #: The steps that earlier stages took.
    steps_before: int = 0
    #: The code behind the weights from here on, and the files in which it is not the checkpoint's.
    code: CodeId = field(default_factory=CodeId)
    changed_files: Sequence[str] = ()

    @property
    def has_state(self) -> bool:
        """Whether the optimisers, counters and all else come from the checkpoint too."""
        return self.kind not in ("fresh", "init_from")

    @property
    def is_own(self) -> bool:
        """Whether the checkpoint is this run's."""
        return self.kind in ("resume", "finished")


def decide_start(
    state: RunState,
    folder: RunFolder | None,
    stage: Stage,
    *,
    resume: str | Path | None,
    trains: bool,
) -> Start:
    """Choose the start: the run's own checkpoint if it has one, else what the settings name.

    `resume` is that argument of Catalyst's `train`.
    """
    own = folder and _own_start(folder, resume, trains)
    start = own or _outside_start(state.settings, resume)
    if start.kind == "resume":
        if stage.is_past(start.checkpoint):
            return replace(start, kind="finished")
        checkpoint, steps_before = stage.entered(start.checkpoint)
        start = replace(start, checkpoint=checkpoint, steps_before=steps_before)
    if not (start.has_state and trains):
        return start
    length = state.duration + start.steps_before
    if not has_ended(start.checkpoint, length, in_steps=bool(state.settings.steps)):
        return start
    if start.kind == "load_from":
        step = start.checkpoint["step"]
        message = f"{start.path} is at step {step} already. Raise steps or epochs."
        raise InputError(message, "resume" if resume else "load_from")
    # A run that was killed just after its last checkpoint resumes, so that its final hooks run.
    closed = folder and start.path == folder.last and folder.record.get("status") == "finished"
    return replace(start, kind="finished") if closed else start


def check_same_settings(start: Start, folder: RunFolder, settings: dict[str, Any]) -> None:
    """Refuse to go on with a run from Python that was given other settings, and list them."""
    if not start.is_own or "given" not in start.checkpoint:
        return
    then, now = (Config(each, {}, folder.path) for each in (start.checkpoint["given"], settings))
    if changes := differences(then, now, None):
        heading = f"{folder.path} holds a run with other settings:"
        cure = f"Give this one another logdir; init_from={str(folder.path)!r} takes the weights."
        raise InputError("\n  ".join([heading, *changes]) + f"\n{cure}")


def _own_start(folder: RunFolder, resume: str | Path | None, trains: bool) -> Start | None:
    """Find the run's latest good checkpoint. An earlier one that `resume` names can be scored."""
    latest = _latest(folder)
    chosen = _file(resume or folder.last).resolve()
    if latest is None or chosen == folder.last.resolve():
        return latest
    if chosen.parent != folder.checkpoints.resolve():
        if without_values(folder.record.get("origin")) == without_values(str(chosen)):
            return latest
        message = f"{folder.path} holds a run that did not start there. Use another logdir."
        raise InputError(message, "resume")
    checkpoint = read_checkpoint(chosen)
    if not trains:
        return Start("resume" if is_ours(checkpoint) else "init_from", chosen, checkpoint)
    if checkpoint.get("step") != latest.checkpoint["step"]:
        raise InputError(
            f"training on from {chosen.name} would overwrite this run, which is at step "
            f"{latest.checkpoint['step']}. Use another logdir, or go on from last.pt.",
            "resume",
        )
    return latest


def _latest(folder: RunFolder) -> Start | None:
    damaged: list[Path] = []
    for path in folder.checkpoints_to_resume():
        try:
            if path.exists():
                checkpoint = read_checkpoint(path)
                return Start("resume", path, checkpoint, tuple(damaged), path != folder.last)
        except DamagedCheckpoint:
            damaged.append(path)
    if damaged or folder.record.get("step"):
        raise InputError(
            f"{folder.path} has trained, but its checkpoints are damaged or gone. "
            "Put one back as checkpoints/last.pt, or start under another name."
        )
    return None


def _outside_start(settings: Settings, resume: str | Path | None) -> Start:
    """Read the checkpoint that `resume`, `load_from` or `init_from` names, if one does."""
    given = {"resume": resume, "load_from": settings.load_from, "init_from": settings.init_from}
    if (key := next((key for key, source in given.items() if source), None)) is None:
        return Start()
    path = _file(given[key] or "")
    with blaming(key=key):
        checkpoint = read_checkpoint(path)
        if is_ours(checkpoint):
            check_last(path, checkpoint, is_named=path == typed_path(given[key] or ""))
    if key == "load_from" and not is_ours(checkpoint):
        raise InputError(f"{path} is not from this runner. Use init_from for its weights.", key)
    whole = key != "init_from" and is_ours(checkpoint)
    return Start("load_from" if whole else "init_from", path, checkpoint)


def _file(source: str | Path) -> Path:
    path = typed_path(source)
    return last_of(path) if path.is_dir() else path
