"""A stage is a run that goes on from the checkpoint of the stage before, in the same folder."""

from dataclasses import dataclass
from typing import Any

from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.files import duplicate


@dataclass(frozen=True)
class Stage:
    """A stage's name and position in its run. The defaults describe a run without stages."""

    name: str | None = None
    number: int = 0
    is_last: bool = True
    #: Whether its runner is of another type than the stage before had, and so takes no state of it.
    has_new_runner: bool = False

    def facts(self, steps_before: int) -> dict[str, Any]:
        """Return the entry that records this stage in a checkpoint."""
        place = {"name": self.name, "number": self.number, "start": steps_before}
        return {"stage": place} if self.name else {}

    def is_past(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether the checkpoint is from a later stage than this one."""
        return bool(self.name) and _number(checkpoint) > self.number

    def entered(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """Return what this stage takes from the run's checkpoint, and the steps before the stage.

        An early stop can end a stage, so only the checkpoint knows that number.
        """
        if not self.name:
            return checkpoint, 0
        if _number(checkpoint) == self.number:
            return checkpoint, checkpoint.get("stage", {}).get("start", 0)
        new_parts = ("task", "runner") if self.has_new_runner else ("task",)
        return _handed_on(checkpoint, new_parts), checkpoint["step"]

    def keep_checkpoints(self, folder: RunFolder) -> None:
        """Keep a named stage's checkpoints as `<stage>.last.pt` and `<stage>.best.pt`."""
        for file in (folder.last, folder.best):
            if self.name and file.exists():
                duplicate(file, file.with_name(f"{self.name}.{file.name}"))


def _number(checkpoint: dict[str, Any]) -> int:
    return checkpoint.get("stage", {}).get("number", 0)


def _handed_on(checkpoint: dict[str, Any], new_parts: tuple[str, ...]) -> dict[str, Any]:
    """Return what a new stage inherits: scored weights, counters, random state and data position.

    Everything that depends on the objective starts afresh, including the ranking behind best.pt,
    the loss's history and a learning rate that a rollback lowered.
    """
    parts = {k: state for k, state in checkpoint["parts"].items() if k not in new_parts}
    parts.pop("watchdog", None)
    parts["updater"] = parts["updater"] | {"lr_factor": 1.0}
    parts["recovery"] = {"rollbacks": parts.get("recovery", {}).get("rollbacks", [])}
    fresh = "training_weights optimizers optimizer_settings schedulers criteria data data_details"
    cleared = {"frozen": [], "frozen_at_start": [], "stopped": False, "engine": None}
    return checkpoint | {
        **cleared,
        **{key: {} for key in fresh.split()},
        "callbacks": {k: state for k, state in checkpoint["callbacks"].items() if k == "timer"},
        "parts": parts,
    }
