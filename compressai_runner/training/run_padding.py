"""Decides what a run's padding holds where its task does not say, and records that."""

import contextlib
from pathlib import Path
from typing import Any

from compressai_runner.models.weights.own_keys import keys_in, set_own_keys
from compressai_runner.store.checkpoint import Checkpoint, read_checkpoint
from compressai_runner.store.runs import find_runs
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.image import ImageTask
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.start import Start

#: It gave the least loss for each architecture in tools/padding.py.
BEST_MODE = "edge"


def settle_padding(runner: Runner, start: Start) -> dict[str, Any]:
    """Give the run's model its padding, and return the entries that record it in a checkpoint.

    Weights that are only scored keep their own. A run keeps the default that it began with, and a
    study's new member takes that of the others, so that its point lies on their curve.
    """
    if (task := getattr(runner, "task", None)) is None:
        return {}
    if not runner._trains:
        if start.checkpoint:
            set_own_keys(runner.model_module, keys_in(start.checkpoint))
        return {}
    earlier = (
        start.checkpoint if start.kind in ("resume", "finished") else _of_study(runner._logdir)
    )
    default = earlier.get("default_pad_mode", "zeros") if earlier else BEST_MODE
    keys = {"pad_mode": default}
    set_own_keys(runner.model_module, keys)
    if isinstance(task, ImageTask):
        keys = task._keys_of_weights()
    return {"default_pad_mode": default, "task_keys": keys}


def _of_study(logdir: str | Path | None) -> Checkpoint | None:
    """Return a checkpoint of another member, if the run belongs to a study that has one."""
    if logdir and (Path(logdir).parent / "study.json").exists():
        for member in find_runs(Path(logdir).parent):
            for file in filter(Path.exists, member.checkpoints_to_resume()):
                with contextlib.suppress(InputError):
                    return read_checkpoint(file)
    return None
