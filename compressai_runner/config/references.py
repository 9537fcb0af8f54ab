"""Puts `${env:NAME}` back in the place of its value in settings."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from compressai_runner.support.environment import REFERENCE, keep_private, without_values
from compressai_runner.support.secrets import redact_tree

# A run's name, its code and the choices from a fixed list are needed to read its config at all.
_NEEDED = re.compile(
    r"name|phase|engine\..*|.*\.type|loaders\.[^.]+\.augment|task\.distortion"
    r"|model|task|runner|(models|optimizers|schedulers|callbacks|loggers)\.[^.]+"  # as `type`
)
# Only here may a number be private. Elsewhere the checkpoint shows it, or the codec needs it.
_SERVICES = re.compile(r"(callbacks|loggers|runner|loaders\.[^.]+\.dataset)\..*")


class Reference(NamedTuple):
    """A private value that came from the environment.

    It is known by its key's last name, so that it is still found after merging has moved it.
    """

    key: str
    value: Any
    #: What the config says, such as `${env:DATA}/train`.
    text: str

    def keep_private(self) -> None:
        """Hide it in the text that this process writes. Results name the folder of a lone image."""
        keep_private(self.text)
        if self.key == "path" and os.path.isfile(os.path.expanduser(self.value)):
            keep_private(f"{self.text}/..")


def is_private(path: str, value: Any) -> bool:
    """Return whether a run can do without a record of this value, under this dotted key."""
    key = re.sub(r"^(sweep\.)?(stages\.[^.]+\.)?", "", path)
    if _NEEDED.fullmatch(key):
        return False
    is_secret = redact_tree({key: value}) != {key: value}
    return isinstance(value, str) or is_secret or bool(_SERVICES.fullmatch(key))


def with_references(data: Mapping[str, Any], references: Sequence[Reference]) -> dict[str, Any]:
    """Return settings in which each private value, or path below one, is its reference again."""
    texts = {(each.key, str(each.value)): each.text for each in references}

    def restored(path: str, value: Any) -> Any:
        if not is_private(path, value):
            return value
        return texts.get((path.rpartition(".")[2], str(value))) or without_values(value)

    return map_values(restored, data)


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
