"""Tells whether a private value is the one that a run was trained with, without holding it."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

from compressai_runner.config.reading import parse_scalar
from compressai_runner.config.references import is_reference
from compressai_runner.support.environment import expanded, without_values
from compressai_runner.support.secrets import redact_tree

#: Their key in `run.json`. Earlier releases have it in configs, checkpoints and bundles.
DIGESTS = "env_digests"


def digest(value: Any) -> str:
    """Return a short hash of a value, in which a login in a URL plays no part."""
    return _hashed(str(parse_scalar(redact_tree(str(value)))))


def agrees(stored: Any, value: Any, digests: Mapping[str, str]) -> bool:
    """Return whether a stored setting, which may hold references, is this value.

    A reference without a digest is that of a secret, which is free to change.
    """
    if is_reference(stored) and stored != value:
        if without_values(value) == stored:  # the same path, perhaps in another spelling
            value = expanded(stored)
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
