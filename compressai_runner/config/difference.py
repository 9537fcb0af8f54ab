"""Whether two configs describe the same run."""

from fnmatch import fnmatchcase
from typing import Any

from compressai_runner.support.secrets import redact_tree

# What may change when a run goes on. Data may move, because its content is checked instead.
_FREE_KEYS = (
    *("name", "root", "steps", "epochs", "phase", "log_every", "checkpoint_minutes", "imports"),
    *("loggers.*", "engine.device", "engine.compile", "engine.graph"),
    *("loaders.infer*", "loaders.*.path", "loaders.*.workers", "loaders.*.cache"),
)
_FREE_CALLBACKS = {
    *("early_stop", "model_summary", "pictures", "progress", "provenance", "rd_plot", "timer")
}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """One line for each key of substance whose value differs."""
    before, after = _substance(old), _substance(new)
    return [
        f"{key}: {before.get(key, 'not set')} -> {after.get(key, 'not set')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _substance(config: dict[str, Any]) -> dict[str, Any]:
    callbacks = {
        name: spec
        for name, spec in config["callbacks"].items()
        if spec and spec["type"] not in _FREE_CALLBACKS
    }
    flat = _flatten(redact_tree(config | {"callbacks": callbacks}), "")
    flat = {k: v for k, v in flat.items() if not any(fnmatchcase(k, free) for free in _FREE_KEYS)}
    return flat | {"counted in": "epochs" if "epochs" in config else "steps"}


def _flatten(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    flat: dict[str, Any] = {}
    for name, item in value.items():
        flat |= _flatten(item, f"{key}.{name}" if key else name)
    return flat
