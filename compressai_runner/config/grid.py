"""Expands a `sweep` section into the points of its grid, and names their folders."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from compressai_runner.config.reading import leaves
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.support.secrets import redact_tree

MAX_MEMBERS = 1000
# CompressAI's qualities 1 to 8, by the distortion that they go with.
LADDERS = {
    "mse": [0.0018, 0.0035, 0.0067, 0.013, 0.025, 0.0483, 0.0932, 0.18],
    "ms-ssim": [2.4, 4.58, 8.73, 16.64, 31.73, 60.5, 115.37, 220],
}

Values = dict[str, Any]

_FIXED = ("name", "label", "root", "sweep", "study", "tune", "format_version")
_PLAIN = re.compile(r"[a-z][a-z0-9_.-]{0,39}")
_MAX_NAME = 160


def points(sweep: Mapping[str, Any]) -> list[Values]:
    """Return every combination of the swept values, each as a mapping by dotted key."""
    axes = {key: _axis(key, values) for key, values in sweep.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_MEMBERS:
        message = f"{count:,} members are over the limit of {MAX_MEMBERS:,}. Split the study."
        raise InputError(message, "sweep")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _axis(key: str, values: Any) -> list[Any]:
    where = f"sweep.{key}"
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", key, re.ASCII):
        raise InputError("expected a dotted config key, such as task.lmbda.", where)
    if key.partition(".")[0] in _FIXED:
        raise InputError("it is the same for the whole study. Set it outside `sweep`.", where)
    if isinstance(values, str) and key.endswith("lmbda"):
        if values.lower() not in LADDERS:
            cure = suggest(values, LADDERS)
            raise InputError(f"expected a list in brackets, or a ladder's name. {cure}", where)
        return LADDERS[values.lower()]
    if not isinstance(values, list) or not values:
        raise InputError("expected a list of values, such as [32, 64].", where)
    if any(redact_tree({key: value}) != {key: value} for value in values):
        raise InputError("a secret would become a folder's name. Set it outside `sweep`.", where)
    seen = set()
    for value in values:
        if (name := word(value)) in seen:
            raise InputError(f"{value!r} is listed twice. Keep one.", where)
        seen.add(name)
    return values


def label(values: Mapping[str, Any]) -> str:
    """Return a file name that depends on these values alone, and not on the grid or its order."""
    name = ",".join(f"{key}={word(values[key])}" for key in sorted(values))
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 9]}+{_digest(name)}"


def word(value: Any) -> str:
    """Return a value as part of a file name: as it is if that is safe, else a hint and a digest."""
    value = json.loads(json.dumps(value), parse_float=_number)
    if isinstance(value, str):
        if _PLAIN.fullmatch(value) and value not in ("true", "false", "null"):
            return value
    elif not isinstance(value, dict | list):
        return json.dumps(value)
    hint = re.sub(r"[^A-Za-z0-9_.-]+", "_", _hint(value)).strip("_.")
    return f"{hint[:48]}+{_digest(json.dumps(value, sort_keys=True))}"


def describe(values: Mapping[str, Any]) -> str:
    """Return the values as readable text, for a curve's name in a legend."""

    def shown(key: str, value: Any) -> str:
        if isinstance(value, dict) and value:
            rest = [shown(k, v) for k, v in leaves(value) if k != "type"]
            return " ".join([str(value.get("type", key)), *rest])
        return f"{key}={value if isinstance(value, str) else json.dumps(value)}"

    return ", ".join(shown(key, value) for key, value in values.items())


def _hint(value: Any) -> str:
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (key != "type", key))
        return " ".join(("" if key == "type" else key) + _hint(value[key]) for key in keys)
    return " ".join(map(_hint, value)) if isinstance(value, list) else str(value)


def _number(text: str) -> float:
    """Parse a float, as an int if it is whole, so that 220 and 220.0 get the same name."""
    return int(number) if (number := float(text)).is_integer() else number


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
