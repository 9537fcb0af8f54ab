"""Keeps credentials out of everything that is recorded."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from compressai_runner.support.environment import LEAST_LENGTH, REFERENCE, without_values
from compressai_runner.support.secret_finder import NAMES, find

HIDDEN = "<hidden>"

_SECRET_NAME = re.compile(rf"{NAMES}$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"{NAMES}|_(?:KEY|PASS|PAT)$", re.IGNORECASE)


def redact(text: str, settings: Any = None, *, is_code: bool = False) -> str:
    """Return the text with references for private values, and `<hidden>` for secrets.

    Secrets are what `secret_finder` finds, and the values of secret environment variables and of
    secret keys in `settings`.
    """
    text = without_values(text, words=not is_code)
    for value in _secret_values(settings):
        text = text.replace(value, HIDDEN)
    return _without_secrets(text)


def redact_tree(value: Any) -> Any:
    """Hide the secrets in nested settings, and also each value whose key names a secret."""
    if isinstance(value, Mapping):
        return {
            key: HIDDEN if _is_secret(key, item) else redact_tree(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_tree(item) for item in value]
    return _without_secrets(value) if isinstance(value, str) else value


def line_of_secret(code: str) -> int | None:
    """Return the number of the first line in which `redact` would hide something, if any."""
    pairs = zip(code.split("\n"), redact(code, is_code=True).split("\n"), strict=False)
    return next((n for n, (line, hidden) in enumerate(pairs, 1) if line != hidden), None)


def refers_to_secret(key: str, text: str) -> bool:
    """Return whether a setting that holds `${env:NAME}` is a secret, by its key or the name."""
    is_all = (found := REFERENCE.fullmatch(text)) and _SECRET_VARIABLE.search(found[1])
    return bool(is_all or _SECRET_NAME.search(key))


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= LEAST_LENGTH and value in text and _SECRET_VARIABLE.search(name):
            text = text.replace(value, HIDDEN)
    kept: list[str] = []
    done = 0
    for start, end in sorted(find(text)):
        if REFERENCE.search(text, start, end):
            continue
        if start > done or not kept:
            kept += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(kept) + text[done:]


def _secret_values(settings: Any) -> Iterator[str]:
    if not isinstance(settings, Mapping):
        return
    for key, value in settings.items():
        if _is_secret(key, value) and len(str(value)) >= 6:
            yield str(value)
        yield from _secret_values(value)


def _is_secret(key: object, value: object) -> bool:
    if isinstance(value, str) and REFERENCE.search(f"{key} {value}"):
        return False
    long_number = isinstance(value, int) and value > 9999
    return (isinstance(value, str) or long_number) and bool(_SECRET_NAME.search(str(key)))
