"""Decides what a run's padding holds where its task does not say, and records that."""

import contextlib
from pathlib import Path
from typing import Any

from compressai_runner.models.weights.own_keys import keys_in, set_own_keys
from compressai_runner.store.checkpoint import Checkpoint, read_checkpoint
from compressai_runner.store.runs import find_runs, is_study
from compressai_runner.support.errors import InputError
from compressai_runner.training.checkpoints.start import Start
from compressai_runner.training.components import Components

#: It gave the least loss for each architecture in tools/padding.py.
BEST_MODE = "edge"


def settle_padding(components: Components, start: Start, logdir: Path | None) -> dict[str, Any]:
    """Give the run's model its padding, and return the entries that record it in a checkpoint.

    Weights that are only scored keep their own. A run keeps the default that it began with, and a
    study's new member takes that of the others, so that its point lies on their curve.
    """
    if components.task is None:
        return {}
    if not components.trains:
        if start.checkpoint:
            set_own_keys(components.main_model, keys_in(start.checkpoint))
        return {}
    earlier = start.checkpoint if start.is_own else _of_study(logdir)
    default = earlier.get("default_pad_mode", "zeros") if earlier else BEST_MODE
    keys = {"pad_mode": default}
    set_own_keys(components.main_model, keys)
    return {"default_pad_mode": default, "task_keys": keys | components.task.keys_of_weights()}


def _of_study(logdir: Path | None) -> Checkpoint | None:
    """Return a checkpoint of another member, if the run belongs to a study that has one."""
    if logdir and is_study(logdir.parent):
        for member in find_runs(logdir.parent):
            for file in filter(Path.exists, member.checkpoints_to_resume()):
                with contextlib.suppress(InputError):
                    return read_checkpoint(file)
    return None
