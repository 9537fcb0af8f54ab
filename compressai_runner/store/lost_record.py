"""Works out what a run's `run.json` said, from the run's other files."""

import collections
import contextlib
import pickle
import zipfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from compressai_runner.store.checkpoint_format import FORMAT_VERSION, Checkpoint, has_ended, is_ours
from compressai_runner.user_code.identity import CodeId


def facts_in(folder: Path, checkpoints: list[Path]) -> dict[str, Any]:
    """Return what the first readable checkpoint and the folder tell. Without one, nothing."""
    for path in checkpoints:
        if checkpoint := _without_tensors(path):
            return _from_checkpoint(checkpoint) | _from_folder(folder, path)
    return {}


class _PlainData(pickle.Unpickler):
    """Reads numbers, text, lists and dicts, and None for other objects. It imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        return collections.OrderedDict if name == "OrderedDict" else lambda *arguments: None

    def persistent_load(self, storage: Any) -> None:
        return None


def _without_tensors(path: Path) -> Checkpoint | None:
    """Read a sound checkpoint of ours without torch, for which listing runs must not wait."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        checkpoint = _PlainData(archive.open(name)).load()
        is_known = is_ours(checkpoint) and checkpoint["format_version"] <= FORMAT_VERSION
        if is_known and not archive.testzip():
            return checkpoint
    return None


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
