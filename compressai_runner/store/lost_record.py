"""Works out what a run's `run.json` said, from the run's other files."""

import contextlib
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from compressai_runner.store.checkpoint_format import Checkpoint, has_ended, is_ours
from compressai_runner.support.errors import InputError
from compressai_runner.user_code.identity import CodeId


def facts_in(folder: Path, checkpoints: list[Path]) -> dict[str, Any]:
    """Return what the first readable checkpoint and the folder tell. Without one, nothing."""
    for path in filter(Path.exists, checkpoints):
        # Here, since listing sound runs must not wait for torch.
        from compressai_runner.store.checkpoint import read_checkpoint

        with contextlib.suppress(InputError):
            if is_ours(checkpoint := read_checkpoint(path)):
                return _from_checkpoint(checkpoint) | _from_folder(folder, path)
    return {}


def _from_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    kept = ("step", "epoch", "engine", "given")
    facts = {key: checkpoint[key] for key in kept if checkpoint.get(key)}
    facts["status"] = "finished" if _is_final(checkpoint) else "interrupted"
    facts["rollbacks"] = checkpoint["parts"].get("recovery", {}).get("rollbacks", [])
    if code := checkpoint.get("trained_code"):
        facts["trained_code"] = CodeId.model_validate(code).digest
    if stage := checkpoint.get("stage"):
        facts["stage"] = stage["name"]
    if (best := checkpoint["callbacks"].get("best", {})).get("ranking"):
        value, step = best["ranking"][0]
        facts["best"] = {"metric": best["metric"], "value": value, "step": step}
    return facts


def _is_final(checkpoint: Checkpoint) -> bool:
    """Return whether it ends a run from a config. One from Python is told when it is resumed."""
    config = checkpoint["hparams"]
    stages, stage = list(config.get("stages") or ()), checkpoint.get("stage", {}).get("name")
    if not config.keys() & {"steps", "epochs"} or (stages and stage != stages[-1]):
        return False
    return has_ended(checkpoint, checkpoint["duration"], in_steps=bool(config.get("steps")))


def _from_folder(folder: Path, checkpoint: Path) -> dict[str, Any]:
    attempts = [each for each in folder.glob("provenance/*") if each.name.isdigit()]
    times = [each.stat().st_mtime for each in (*attempts, checkpoint)]
    created, updated = (
        datetime.fromtimestamp(time, timezone.utc).isoformat(timespec="seconds")
        for time in (min(times), max(times))
    )
    attempt = max((int(each.name) for each in attempts), default=1)
    return {"created": created, "updated": updated, "attempt": attempt}
