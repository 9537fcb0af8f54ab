"""Chooses the checkpoint that a run starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from compressai_runner.config.schema import Settings
from compressai_runner.store.checkpoint import (
    Checkpoint,
    DamagedCheckpoint,
    is_ours,
    read_checkpoint,
)
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path


@dataclass(frozen=True)
class Start:
    """`own` goes on with this run, `state` takes all from another one, `weights` only those."""

    kind: Literal["own", "state", "weights"]
    path: Path
    checkpoint: Checkpoint
    damaged: tuple[Path, ...] = ()
    #: Whether the run's ending was seen through. A kill can come right after its last checkpoint.
    closed: bool = False


def own_start(folder: RunFolder, resume: str | Path | None, trains: bool) -> Start | None:
    """The run's own latest good checkpoint. An earlier one, named by `resume`, can be scored."""
    latest = _latest(folder)
    if (
        latest is None
        or resume is None
        or (chosen := _file(resume).resolve()) == folder.last.resolve()
    ):
        return latest
    if chosen.parent != folder.checkpoints.resolve():
        if folder.record.get("origin") == str(chosen):
            return latest
        message = f"{folder.path} holds a run that did not start there. Use another logdir."
        raise InputError(message, "resume")
    checkpoint = read_checkpoint(chosen)
    if not trains:
        return Start("own" if is_ours(checkpoint) else "weights", chosen, checkpoint)
    if checkpoint.get("step") != latest.checkpoint["step"]:
        raise InputError(
            f"training on from {chosen.name} would overwrite this run, which is at step "
            f"{latest.checkpoint['step']}. Use another logdir, or go on from last.pt.",
            "resume",
        )
    return latest


def _latest(folder: RunFolder) -> Start | None:
    damaged: list[Path] = []
    for path in (folder.last, folder.previous, folder.best):
        try:
            if path.exists():
                closed = path == folder.last and folder.record.get("status") == "finished"
                return Start("own", path, read_checkpoint(path), tuple(damaged), closed)
        except DamagedCheckpoint:
            damaged.append(path)
    if damaged or folder.record.get("step"):
        raise InputError(
            f"{folder.path} has trained, but its checkpoints are damaged or gone. "
            "Put one back as checkpoints/last.pt, or start under another name."
        )
    return None


def outside_start(settings: Settings, resume: str | Path | None) -> Start | None:
    given = {"resume": resume, "load_from": settings.load_from, "init_from": settings.init_from}
    key = next((key for key, source in given.items() if source), None)
    if key is None:
        return None
    path = _file(given[key] or "")
    try:
        checkpoint = read_checkpoint(path)
    except InputError as error:
        raise InputError(str(error), key) from None
    if key == "load_from" and not is_ours(checkpoint):
        raise InputError(f"{path} is not from this runner. Use init_from for its weights.", key)
    whole = key != "init_from" and is_ours(checkpoint)
    return Start("state" if whole else "weights", path, checkpoint)


def _file(source: str | Path) -> Path:
    path = typed_path(source)
    return RunFolder(path).last if path.is_dir() else path
