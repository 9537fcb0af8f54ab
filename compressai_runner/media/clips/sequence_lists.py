"""Reads DCVC's JSON list of test sequences, which gives each one's size and frame count."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from compressai_runner.config.schema import Count, explain
from compressai_runner.media.folders import Listing, sequence_list
from compressai_runner.support.console import listed
from compressai_runner.support.errors import InputError, blaming, suggest
from compressai_runner.support.files import decoded_text

_MAX_BYTES = 2**24


class Entry(BaseModel):
    """What a list says of one sequence. The first lists had `gop`, and no size."""

    width: Count | None = None
    height: Count | None = None
    frames: Count | None = None
    intra_period: int | None = Field(None, validation_alias=AliasChoices("intra_period", "gop"))


class _Class(BaseModel):
    test: bool = True
    base_path: str = ""
    sequences: dict[str, Entry]


class _List(BaseModel):
    root_path: str = ""
    test_classes: dict[str, _Class]


def read_sequences(path: str) -> tuple[Listing, dict[str, dict[str, Any]]]:
    """List the sequences that `FILE.json` or `FILE.json@CLASS` names, each with its `Entry`."""
    file, chosen = sequence_list(path) or (Path(path), "")
    with blaming(file):
        found = _parsed(file)
        if chosen and chosen not in found.test_classes:
            raise InputError(f"it has no class '{chosen}'. {suggest(chosen, found.test_classes)}")
        tested = [chosen] if chosen else [n for n, c in found.test_classes.items() if c.test]
        entries = {
            _located(file, os.path.join(found.root_path, each.base_path, name)): entry
            for each in map(found.test_classes.__getitem__, tested)
            for name, entry in each.sequences.items()
        }
        if not entries:
            raise InputError('it lists no sequence to test. Give a class "test": 1.')
    root = os.path.commonpath([os.path.dirname(each) for each in entries])
    facts = {os.path.relpath(p, root): e.model_dump(exclude_none=True) for p, e in entries.items()}
    mixed = f"the means are over all of {listed(tested)}. For one class, write {file}@{tested[0]}"
    return Listing(Path(root), [*facts], (mixed,) if tested[1:] else ()), facts


def _parsed(file: Path) -> _List:
    try:
        if file.stat().st_size > _MAX_BYTES:
            raise InputError("it is too large for a list of sequences.")
        content = json.loads(decoded_text(file.read_bytes(), file))
        if not isinstance(content, dict):
            content = {}
        if content and all(isinstance(c, dict) and "sequences" in c for c in content.values()):
            content = {"test_classes": content}  # as the first DCVC has it
        return _List.model_validate(content)
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}.") from None
    except ValidationError as error:
        raise InputError(f"it is no list of sequences: {explain(error, '', [])}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}.") from None


def _located(file: Path, path: str) -> str:
    """Find a sequence from the list's folder or the working one. Some lists leave out `.yuv`."""
    path = os.path.expanduser(path.replace("\\", "/"))
    for start in (file.parent, Path()):
        for ending in ("", ".yuv"):
            if os.path.exists(found := os.path.join(start, path + ending)):
                return os.path.abspath(found)
    raise InputError(f'there is no {path}. Correct "root_path", or give its class "test": 0.')
