"""Keeps credentials out of everything that is recorded."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "<hidden>"

_WORDS = r"(?:(?:api|access|secret|private)[_-]?key|secret|password|passwd|token|credentials?)"
_SECRET_NAME = re.compile(rf"{_WORDS}$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"{_WORDS}|_(?:KEY|PASS|PAT)$", re.IGNORECASE)
_CODE = r"Tensor|Optional|torch\.|nn\.|self\.|args\."
# The text in group 1 stays. Unquoted values must not look like code: `token = x[0]` is no secret.
_PATTERNS = [
    re.compile(r"(://)[^/\s@]{1,500}(?=@)"),
    re.compile(rf"""(?i)({_WORDS}["']?[ \t]{{0,9}}[:=][ \t]{{0,9}}["'])[^\s"']+(?=["'])"""),
    re.compile(rf"(?i)({_WORDS}(?:=|: ))(?!{_CODE})[^\s\"'(),<\[\]]{{6,200}}(?=[\s'\"]|$)"),
    re.compile(rf"(?i)(--[\w-]{{0,40}}{_WORDS} )\S+"),
    re.compile(r"()\b(?:gh[pousr]_|github_pat_|glpat-|sk-)[\w-]{20,}"),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})"),
    re.compile(r"(PRIVATE KEY-----)[\sA-Za-z0-9+/=-]{20,8000}?(?=-----END)"),
]


def redact(text: str, settings: Any = None) -> str:
    """Return the text with its secrets replaced by `<hidden>`.

    That covers logins in URLs, patterns such as `password=...`, well-known formats of token, and
    the values of secret environment variables and of secret keys in `settings`.
    """
    variables = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for value in [*(v for v in variables if len(v) >= 8), *_secret_values(settings)]:
        text = text.replace(value, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact_tree(value: Any) -> Any:
    """Apply `redact` to nested settings, and also hide each value whose key names a secret."""
    if isinstance(value, Mapping):
        return {
            key: HIDDEN if _is_secret(key, item) else redact_tree(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_tree(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _secret_values(settings: Any) -> Iterator[str]:
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        if _is_secret(key, value) and len(str(value)) >= 6:
            yield str(value)
        yield from _secret_values(value)


def _is_secret(key: object, value: object) -> bool:
    long_number = isinstance(value, int) and value > 9999
    return (isinstance(value, str) or long_number) and bool(_SECRET_NAME.search(str(key)))
