"""Puts `${env:NAME}` back in the place of its value, and tells later if a value is the same."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from compressai_runner.config.reading import Reference, parse_scalar
from compressai_runner.support.secrets import REFERENCE, redact_tree, refers_to_secret

# A run's name, its code and the choices from a fixed list are needed to read its config at all.
_OPEN_KEYS = ("name", "*.type", "phase", "engine.*", "loaders.*.augment", "task.distortion")
# Only here may a number be private. Elsewhere the checkpoint shows it, or the codec needs it.
_PRIVATE_PARTS = ("callbacks.*", "loggers.*", "runner.*", "loaders.*.dataset.*")


def with_references(data: Mapping[str, Any], references: Sequence[Reference]) -> dict[str, Any]:
    """Return settings in which each value from the environment is its reference again."""
    texts = {(each.key, str(each.value)): each.text for each in references}

    def restored(path: str, value: Any) -> Any:
        key = path.rpartition(".")[2]
        if (text := texts.get((key, str(value)))) is None or _is_open(path):
            return value
        is_secret = redact_tree({key: value}) != {key: value}
        is_text = isinstance(parse_scalar(str(value)), str)  # a number may have been quoted
        return text if is_text or is_secret or is_private(path) else value

    return map_values(restored, data)


def is_private(path: str) -> bool:
    """Return whether a dotted key belongs to a part that may well talk to a service."""
    return any(fnmatchcase(_in_stage(path), pattern) for pattern in _PRIVATE_PARTS)


def map_values(function: Callable[[str, Any], Any], data: Any, path: str = "") -> Any:
    """Replace each single value in nested settings by `function(dotted key, value)`."""
    if isinstance(data, Mapping):
        return {k: map_values(function, v, f"{path}.{k}".lstrip(".")) for k, v in data.items()}
    if isinstance(data, list):
        return [map_values(function, item, path) for item in data]
    return function(path, data)


def references_in(data: Any) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each value that holds a reference."""
    found: list[tuple[str, Any]] = []
    map_values(lambda *pair: found.append(pair), data)
    return ((path, value) for path, value in found if is_reference(value))


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(REFERENCE.search(value))


def expanded(text: str) -> str:
    """Return text with the values of its variables. Those that are not set stay as references."""
    return REFERENCE.sub(lambda found: os.environ.get(found[1]) or found[0], text)


def digests_of(data: Any, values: Callable[[str], Any] = expanded) -> dict[str, str]:
    """Return a digest of the value behind each reference in `data`. A secret gets none."""
    found = list(references_in(data))
    secret = {text for path, text in found if refers_to_secret(path, text)}
    return {text: digest(values(text)) for _, text in found if text not in secret}


def digest(value: Any) -> str:
    """Return a short hash of a value, in which a login in a URL plays no part."""
    return _hashed(str(parse_scalar(redact_tree(str(value)))))


def agrees(stored: Any, value: Any, digests: Mapping[str, str]) -> bool:
    """Return whether a stored setting, which may hold references, is this value.

    A reference without a digest is that of a secret, which is free to change.
    """
    if is_reference(stored) and stored != value:
        return value is not None and digests.get(stored) in (None, digest(value))
    if isinstance(stored, dict) and isinstance(value, dict) and stored.keys() == value.keys():
        return all(agrees(stored[key], value[key], digests) for key in stored)
    if isinstance(stored, list) and isinstance(value, list) and len(stored) == len(value):
        return all(agrees(a, b, digests) for a, b in zip(stored, value, strict=True))
    return bool(stored == value)


@functools.cache
def _hashed(text: str) -> str:
    """Hash slowly and keep three bytes, which shows a change but hardly helps to guess the text."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="replace"), b"env", 50_000, 3).hex()


def _is_open(path: str) -> bool:
    """Return whether a key keeps its value. A stage may still name a component without `type`."""
    key = _in_stage(path)
    is_name = key != path and key.count(".") == (key.partition(".")[0] not in ("task", "runner"))
    return is_name or any(fnmatchcase(key, pattern) for pattern in _OPEN_KEYS)


def _in_stage(path: str) -> str:
    return path.split(".", 2)[-1] if path.startswith("stages.") else path
