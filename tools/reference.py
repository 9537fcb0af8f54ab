"""Writes docs/reference/keys.md and docs/reference/python.md from the source's docstrings.

    python tools/reference.py

A test fails while a page is out of date.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import reference_api
from pydantic import BaseModel

import compressai_runner
from compressai_runner.config import components, schema
from compressai_runner.config.difference import as_typed
from compressai_runner.config.loading import FIRST_KEYS
from compressai_runner.config.registry import Registry
from compressai_runner.config.signatures import parameters

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
HEAD = """\
# Config keys

These are all the config keys and built-in components. [Configs](../train/configs.md) says how they
go together. `python tools/reference.py` makes this page from the source; do not edit it.
"""
SECTIONS = {
    "task": components.TASKS,
    "task.loss": components.LOSSES,
    "loaders.*.dataset": components.DATASETS,
    "optimizers.*": components.OPTIMIZERS,
    "schedulers.*": components.SCHEDULERS,
    "callbacks.*": components.CALLBACKS,
    "loggers.*": components.LOGGERS,
}
WORDS = {"string": "text", "boolean": "flag", "object": "mapping", "array": "list"}


def pages() -> dict[Path, str]:
    return {FOLDER / "keys.md": keys_page(), FOLDER / "python.md": reference_api.page()}


def keys_page() -> str:
    defaults = effective_defaults()
    loaders = {
        kind: schema.complete_loader(kind, {"path": "."}).model_dump(exclude={"path"})
        for kind in schema.LOADER_KINDS
    }
    by_kind = {
        key: ", ".join(f"{k} {shown(d[key])}" for k, d in loaders.items() if d[key] is not None)
        for key in loaders["train"]
    }
    run = {key: shown(value) for key, value in defaults.items() if key not in ("name", "model")}
    parts = [
        keys("The run", schema.Schema, run | {"loaders": "required", "engine": "", "name": ""}),
        keys("`loaders.*`", schema.LoaderConfig, by_kind),
        keys("`init`", schema.InitConfig, {}),
        keys("`divergence`", schema.DivergenceConfig, {}),
        keys("`engine`", schema.EngineConfig, {}),
        keys("`study`", schema.StudyConfig, {}),
        keys("`study.warm_start`", schema.WarmStartConfig, {}),
        keys("`tune`", schema.TuneConfig, {}),
        keys("`tune.space.*`", schema.RangeConfig, {}),
        *(builtins(key, registry) for key, registry in SECTIONS.items()),
    ]
    return "\n".join([HEAD, *parts])


def effective_defaults() -> dict[str, Any]:
    """What a config that says the least possible resolves to."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "least.yaml")
        file.write_text("model: any\nloaders: {train: {path: .}}")
        return compressai_runner.load_config(file, dry_run=False).data


def keys(title: str, section: type[BaseModel], defaults: dict[str, str]) -> str:
    properties = section.model_json_schema()["properties"]
    rows = []
    # In the order of a resolved config, which starts with what matters most.
    for key in dict.fromkeys([*(FIRST_KEYS if section is schema.Schema else ()), *properties]):
        field = section.model_fields[key]
        default = "required" if field.is_required() else shown(field.default)
        assert field.description, f"{section.__name__}.{key} has no docstring"
        rows.append(
            (f"`{key}`", kind(properties[key]), defaults.get(key, default), field.description)
        )
    return f"## {title}\n\n" + table(("Key", "Type", "Default", "Meaning"), rows)


def builtins(key: str, registry: Registry) -> str:
    """One heading for each built-in component, with a table of the arguments that it takes."""
    parts = [f"## `{key}`\n"]
    if registry._slot_keys:
        own = ", ".join(f"`{name}`" for name in registry._slot_keys)
        link = "[Configs](../train/configs.md#optimisers-and-schedulers)"
        parts.append(f"Each also takes {own}; see {link}.\n")
    for name in registry.builtins:
        factory = registry.resolve(name, key)
        parts += [f"### `type: {name}`\n", reference_api.parsed(factory).description.strip() + "\n"]
        if rows := list(arguments(factory, registry)):
            parts.append(table(("Key", "Default", "Meaning"), rows))
    return "\n".join(parts)


def arguments(factory: Any, registry: Registry) -> Iterator[tuple[str, str, str]]:
    meanings = reference_api.meanings(factory)
    for name, parameter in parameters(factory)[0].items():
        if name not in registry._supplied:
            required = parameter.default is parameter.empty
            yield f"`{name}`", "required" if required else shown(parameter.default), meanings[name]


def kind(described: dict[str, Any]) -> str:
    """A JSON schema in a few words."""
    if "anyOf" in described:
        return ", ".join(kind(each) for each in described["anyOf"] if each.get("type") != "null")
    if choices := described.get("enum") or ("const" in described and [described["const"]]):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "enum" in described.get("items", {}):
        return f"list of {kind(described['items'])}"
    word = WORDS.get(described.get("type", ""), described.get("type", "any"))
    most = described.get("maximum", described.get("le", float("inf")))
    return f"{word} up to {most:,}" if most < 10**9 else word


def shown(value: Any) -> str:
    if isinstance(value, dict):
        names = [value["type"]] if "type" in value else value
        return ", ".join(f"`{name}`" for name in names)
    if value in (None, [], ()):
        return ""
    if isinstance(value, list | tuple):
        return f"`{as_typed(list(value))}`"
    return f"`{value}`" if isinstance(value, str) else json.dumps(value)


def table(heads: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> str:
    lines = [f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in [heads, *rows]]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]]) + "\n"


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
