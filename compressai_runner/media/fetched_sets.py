"""Finds the standard sets on disk, once they are fetched."""

import os
from pathlib import Path

import platformdirs

from compressai_runner.curves.result.sets import SETS, downloads
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.support.files import typed_path

PREFIX = "data:"
HOME_VARIABLE = "COMPRESSAI_RUNNER_DATA"
#: The file that records a set's source. It is written last, so it also marks the set as complete.
RECORD = ".source.json"


def home() -> Path:
    """Return the folder that holds the fetched sets."""
    cache = platformdirs.user_cache_path("compressai-runner") / "data"
    return typed_path(os.environ.get(HOME_VARIABLE) or cache)


def set_name(text: str) -> str:
    """Return the folder name of the set in `kodak` or `data:kodak`, under either of its names."""
    name = text.removeprefix(PREFIX).strip().lower()
    if not (download := SETS[name].download if name in SETS else downloads().get(name)):
        raise InputError(f"there is no standard set '{name}'. {suggest(name, downloads())}")
    return download.name


def is_fetched(name: str) -> bool:
    return (home() / name / RECORD).is_file()


def locate(path: str) -> Path:
    """Return a fetched set's folder, or raise InputError if it is missing. This never downloads."""
    name = set_name(path)
    if not is_fetched(name):
        raise InputError(f"{name} is not in {home()}. Fetch it: compressai-runner data {name}")
    return home() / name
