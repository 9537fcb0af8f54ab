"""What a checkpoint's keys say: whether it is ours, and whether its run has ended. No torch."""

from typing import Any

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]


def is_ours(checkpoint: Checkpoint) -> bool:
    """Return whether this runner wrote the checkpoint."""
    return "format_version" in checkpoint and "models" in checkpoint


def has_ended(checkpoint: Checkpoint, length: int, *, in_steps: bool) -> bool:
    """Return whether the checkpoint is at the end of a run of `length` steps, or epochs."""
    reached = checkpoint["step" if in_steps else "epoch"] >= length
    is_between_epochs = not checkpoint["counters"]["epoch_is_open"]
    return is_between_epochs and (reached or stays_stopped(checkpoint, length))


def stays_stopped(checkpoint: Checkpoint, length: int) -> bool:
    """Return whether an early stop still holds. More steps or epochs lift it."""
    return checkpoint["stopped"] and length <= checkpoint["duration"]
