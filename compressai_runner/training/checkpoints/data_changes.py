"""Notices that a resumed run's data is not what it was.

Other training images are refused. Held-out loaders may change, and their scores then start afresh.
"""

import json
from collections.abc import Mapping
from typing import Any

from compressai_runner.data.frames import files_of
from compressai_runner.store.checkpoint import Checkpoint
from compressai_runner.support.digests import short_digest
from compressai_runner.support.errors import InputError
from compressai_runner.training.engine import Engine
from compressai_runner.training.resumable_loader import length


def data_facts(loaders: Mapping[str, Any], engine: Engine, earlier: Checkpoint) -> dict[str, Any]:
    """Describe the loaders for checkpoints, and refuse other training images than `earlier`'s."""
    # A loader that sits out this phase keeps its entries.
    facts = {key: dict(earlier.get(key, {})) for key in ("data", "data_details")}
    for name, loader in loaders.items():
        if hasattr(loader, "fingerprint"):
            facts["data"][name] = loader.fingerprint()
        with engine.failing_together():
            known = facts["data_details"].get(name, {})
            details = _details(loader, known) if engine.is_main_process else None
        facts["data_details"][name] = engine.from_main(details)
        if name.startswith("train") and (change := _change_of(name, earlier, facts, "content")):
            raise InputError(
                f"these are other images than the run had ({change}). "
                "Restore them, or go on under another name with load_from.",
                f"loaders.{name}.path",
            )
    return facts


def changed_held_out(
    loaders: Mapping[str, Any], checkpoint: Checkpoint, facts: dict[str, Any]
) -> list[str]:
    """Return the held-out loaders whose scores cannot be compared with a checkpoint's."""
    keys = "content", "crop", "dataset", "samples"
    names = (name for name in loaders if not name.startswith("train"))
    return [name for name in names if _change_of(name, checkpoint, facts, *keys)]


def _change_of(name: str, earlier: Checkpoint, facts: dict[str, Any], *keys: str) -> str | None:
    """Say how a loader's files or these details have changed, as far as `earlier` tells."""
    then, now = earlier.get("data", {}).get(name), facts["data"].get(name)
    if then and now and then != now:
        return f"then: {then}; now: {now}"
    before = earlier.get("data_details", {}).get(name) or _in_config(name, earlier)
    details = facts["data_details"].get(name, {})
    changed = [
        key for key in keys if key in before and before[key] != details.get(key, before[key])
    ]
    return f"the same names and sizes, but other {changed[0]}" if changed else None


def _details(loader: Any, known: dict[str, Any]) -> dict[str, Any]:
    files = files_of(getattr(loader, "source", None))
    details = files.content(known) if files is not None else {}
    if hasattr(loader, "fingerprint") and hasattr(loader, "config"):
        spec = json.dumps(loader.config.dataset, default=lambda each: type(each).__name__)
        return details | {"crop": loader.config.crop, "dataset": short_digest(spec)}
    return {"samples": length(getattr(loader, "dataset", loader))}


def _in_config(name: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the crop in the config of a checkpoint from before loaders' details were recorded."""
    if not checkpoint.get("data", {}).get(name):
        return {}
    config, stage = checkpoint["hparams"], checkpoint.get("stage", {}).get("name")
    layers = [config, config.get("stages", {}).get(stage) or {}] if stage else [config]
    specs = [layer.get("loaders", {}).get(name) for layer in layers]
    given = [spec for spec in specs if isinstance(spec, dict)]
    return {"crop": {k: v for spec in given for k, v in spec.items()}.get("crop")} if given else {}
