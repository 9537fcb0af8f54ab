"""Turns `${env:NAME}` into its value, and the value back into `${env:NAME}` in text that leaves."""

import os
import re
from collections.abc import Mapping
from typing import Any

#: How a config refers to an environment variable, whose name is in group 1.
REFERENCE = re.compile(r"\$\{env:(\w+)\}")
#: A shorter word is too likely to occur by chance.
LEAST_LENGTH = 8

_private: set[str] = set()


def keep_private(text: str) -> None:
    """Hide from now on what a text such as `${env:DATA}/train` and its variables stand for."""
    if variables := [found[0] for found in REFERENCE.finditer(text)]:
        _private.update([text, *variables])


def expanded(text: str) -> str:
    """Return text with the values of its variables. Those that are not set stay as references."""
    keep_private(text)
    return REFERENCE.sub(lambda found: os.environ.get(found[1]) or found[0], text)


def without_values(data: Any, words: bool = False) -> Any:
    """Return text, or nested data, with references in the place of private paths.

    With `words`, other values are replaced too. That is not for code or for records, where the same
    word may mean something else.
    """
    spellings = _spellings(words)
    longest_first = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    # Only a whole path or word counts: /data leaves /database, /mnt/data and ./data alone.
    start = r"(?<![\w}])(?!(?<=[.~])/)" + ("" if words else r"(?<!\w/)")
    whole = re.compile(rf"{REFERENCE.pattern}|{start}(?:{longest_first})(?:(?<=/)|(?![\w-]))")

    def replaced(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: replaced(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [replaced(each) for each in item]
        if isinstance(item, str):
            return whole.sub(lambda found: spellings.get(found[0], found[0]), item)
        return item

    return replaced(data) if spellings else data


def _spellings(words: bool) -> dict[str, str]:
    """Map each way to write a private value to its reference."""
    found = {}
    for text in sorted(_private, key=lambda text: (-len(text), text)):  # the shortest wins
        if REFERENCE.search(value := expanded(text)):
            continue
        forms, path = [value.rstrip("/")], os.path.expanduser(value)
        if "/" in value or os.path.exists(path):
            forms += [os.path.abspath(path), os.path.realpath(path), os.path.relpath(path)]
        for form in forms:
            if "/" in form and form.strip("./"):
                found[form] = text
            elif len(form) >= LEAST_LENGTH and "/" not in form:
                end = "" if words else "/"  # which shows that it is a folder's name
                found[form + end] = text + end
    return found
