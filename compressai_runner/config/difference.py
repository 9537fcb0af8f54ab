"""Compares configs: whether two describe the same run, and in which keys several runs differ."""

import contextlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from compressai_runner.config import distortion
from compressai_runner.config.components import MODELS, OPTIMIZERS, SCHEDULERS, TASKS
from compressai_runner.config.digests import DIGESTS, agrees
from compressai_runner.config.loading import Config, located, stages_of
from compressai_runner.config.objective import INHERITED
from compressai_runner.config.reading import leaves
from compressai_runner.config.references import is_reference, map_values
from compressai_runner.config.signatures import parameters
from compressai_runner.support.errors import InputError
from compressai_runner.support.secrets import redact_tree
from compressai_runner.user_code.importing import import_listed, search_in

# These keys do not affect the trained model.
_INCIDENTAL_KEYS = (
    *("format_version", "name", "label", "root", "phase", "log_every", "checkpoint_minutes"),
    "imports",
    *("loggers.*", "engine.device", "engine.compile", "engine.graph", "engine.fast_layers"),
    *("loaders.infer*", "loaders.valid*"),
    *("loaders.*.workers", "loaders.*.cache", f"{DIGESTS}*"),
    *(f"*task.{INHERITED}", "*task.activation_checkpointing"),
)
# These may also change on resume. Data may move, because its content is checked instead.
_FREE_KEYS = ("steps", "epochs", "loaders.*.path", "divergence.*")
_FREE_CALLBACKS = {
    *("early_stop", "model_summary", "pictures", "progress", "provenance", "rd_plot", "timer")
}


def differences(old: Config, new: Config, stage: str | None) -> list[str]:
    """Return one line for each changed key that prevents resuming `old` with `new`.

    `old` is as `load_stored` gives it. `stage` is the stage of the run's last checkpoint. The
    stages after it are free to change.
    """
    then, now = stages_of(old), stages_of(new)
    digests = old.data.get(DIGESTS, {})
    if not then and not now:
        return _changed_lines(*_fixed_on_resume(old, new), digests)
    stage = stage if stage in then else next(iter(then), None)
    begun = list(then)[: list(then).index(stage) + 1] if stage else []
    if not begun or list(now)[: len(begun)] != begun:
        return [f"stages: {as_typed(begun or None)} -> {as_typed(list(now) or None)}"]
    lines = []
    for name in begun:
        before, after = _fixed_on_resume(then[name], now[name])
        if name != stage:
            before["steps"], after["steps"] = then[name].data["steps"], now[name].data["steps"]
        lines += [f"stage {name}: {line}" for line in _changed_lines(before, after, digests)]
    return lines


def _changed_lines(
    before: dict[str, Any], after: dict[str, Any], digests: Mapping[str, str]
) -> list[str]:
    lines = []
    for key in before | after:
        if not agrees(before.get(key), after.get(key), digests):
            then = before.get(key, "not set")
            if is_reference(then):
                then += " as it was then"
            lines.append(f"{key}: {then} -> {after.get(key, 'not set')}")
    return lines


def settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by which runs are told apart, by dotted key, with secrets hidden.

    A reference is followed by its digest, so that runs differ where the variable did.
    """
    digests = config.get(DIGESTS)
    if not isinstance(digests, dict):
        return affecting_the_model(config)

    def marked(_: str, value: Any) -> Any:
        return f"{value}#{digests[value]}" if is_reference(value) and value in digests else value

    return map_values(marked, affecting_the_model(config))


def affecting_the_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that affect the trained model, by dotted key, with secrets hidden."""
    callbacks = config.get("callbacks")
    if not isinstance(callbacks, dict):
        callbacks = {}
    callbacks = {
        name: spec
        for name, spec in callbacks.items()
        if isinstance(spec, dict) and str(spec.get("type")) not in _FREE_CALLBACKS
    }
    flat = leaves(redact_tree({**config, **_spelt_out(config), "callbacks": callbacks}))
    return _without({k: v for k, v in flat if v not in (None, {})}, _INCIDENTAL_KEYS)


def _spelt_out(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the task and the further models in one spelling, so that equal ones compare equal.

    A config keeps a distortion as it was typed, and a stored one may lack some defaults.
    """
    found: dict[str, Any] = {}
    if isinstance(task := config.get("task"), dict):
        found["task"] = task = TASKS.with_defaults(task)
        if "distortion" in task:
            with contextlib.suppress(InputError):  # a user's task may know other distortions
                task["distortion"] = distortion.checked(task["distortion"])
    if isinstance(models := config.get("models"), dict):
        found["models"] = {
            name: MODELS.with_defaults(spec) if isinstance(spec, dict) else spec
            for name, spec in models.items()
        }
    return found


def distinctions(runs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return, for each run's `settings`, the ones that differ from the other runs'.

    A value of None means that the run does not set the key. Where a component's type differs, its
    arguments are compared only among the runs that have the same type.
    """
    keys = list(dict.fromkeys(key for run in runs for key in run))
    found: list[dict[str, Any]] = [{} for _ in runs]
    for key in keys:
        owners = [k for k in keys if k.endswith(".type") and k != key and key.startswith(k[:-4])]
        kinds = [repr([run.get(owner) for owner in owners]) for run in runs]
        first: dict[str, Any] = {}
        pairs = list(zip(kinds, (run.get(key) for run in runs), strict=True))
        varied = {kind for kind, value in pairs if first.setdefault(kind, value) != value}
        for own, (kind, value) in zip(found, pairs, strict=True):
            if kind in varied:
                own[key] = value
    return found


def label(keys: Mapping[str, Any]) -> str:
    """Format settings as command-line overrides, such as `model.N=192, seed=1`."""
    return ", ".join(f"{key}={as_typed(value)}" for key, value in keys.items())


def as_typed(value: Any) -> str:
    """Format a value as it is typed in an override, such as `null`, `true` or `[1,2]`."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return "null" if value is None else str(value).lower() if type(value) is bool else str(value)


def _fixed_on_resume(old: Config, new: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    free = [*_FREE_KEYS, *(f"task.{key}" for key in _not_taken(new))]

    def fixed(config: dict[str, Any]) -> dict[str, Any]:
        counted = "epochs" if "epochs" in config else "steps"
        return _without(affecting_the_model(config), free) | {"counted in": counted}

    before, after = fixed(old.data), fixed(new.data)
    if new.file.is_file() and (one_sided := before.keys() ^ after.keys()):
        usual = own_defaults(new)
        for key in one_sided & usual.keys():
            if before.get(key, after.get(key)) == usual[key]:
                before[key] = after[key] = usual[key]
    return before, after


def own_defaults(config: Config) -> dict[str, Any]:
    """Return the default arguments that only an import tells, such as a CompressAI model's `M`."""
    data = config.data
    parts = [("model", MODELS, data["model"]), ("task", TASKS, data["task"])]
    for key, kind in {"models": MODELS, "optimizers": OPTIMIZERS, "schedulers": SCHEDULERS}.items():
        parts += [(f"{key}.{name}", kind, spec) for name, spec in data.get(key, {}).items() if spec]
    found = {}
    search_in(Path.cwd(), config.file.parent)
    with contextlib.suppress(InputError):  # the run's own checks name what cannot be imported
        import_listed(data)
        for key, kind, spec in parts:
            if not kind.is_built_in(spec["type"]):
                for name, parameter in parameters(kind.resolve(spec["type"], key))[0].items():
                    value = parameter.default
                    if isinstance(value, int | float | str | list | tuple):
                        found[f"{key}.{name}"] = list(value) if isinstance(value, tuple) else value
    return found


def _not_taken(config: Config) -> list[str]:
    """Return the keys that a user's task inherits and does not take, which only its code tells."""
    task = config.data.get("task")
    if not isinstance(task, dict) or INHERITED not in task:
        return []
    search_in(Path.cwd(), config.file.parent)
    with located(config.origins):
        import_listed(config.data)
        taken = parameters(TASKS.resolve(task["type"], "task.type"))[0]
    return [key for key in task[INHERITED] if key not in taken]


def _without(flat: dict[str, Any], patterns: Sequence[str]) -> dict[str, Any]:
    return {k: v for k, v in flat.items() if not any(fnmatchcase(k, p) for p in patterns)}
