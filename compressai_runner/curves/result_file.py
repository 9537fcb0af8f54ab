"""Opens a result file, for every command that reads one. No torch, so that comparing is quick."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from compressai_runner.support.errors import InputError, from_newer_release

FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
#: What identical images score, since JSON has no infinity.
MAX_DB = 100.0

Result = dict[str, Any]


def read_result(path: Path) -> Result:
    """Ours or somebody else's, with its own keys in lower case. Empty if it is no mapping."""
    try:
        if path.stat().st_size > MAX_BYTES or not path.is_file():
            raise InputError(f"{path} is not a file of at most {MAX_BYTES:,} bytes.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        file = json.loads(content, object_pairs_hook=_mapping)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a result file in JSON: {error}") from None
    result = {key.lower(): value for key, value in file.items()} if isinstance(file, dict) else {}
    if type(result.get("format_version")) is int and result["format_version"] > FORMAT_VERSION:
        raise InputError(from_newer_release(path))
    return result


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two curves pasted into one file, `json` would keep the second without a word."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        for key, value in pairs:
            if counts[key] > 1 and isinstance(value, list | dict) and value != mapping[key]:
                raise ValueError(f"`{key}` is there twice. Keep one.")
    return mapping
