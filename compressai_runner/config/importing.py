"""Importing the user's code by the name that a config gives."""

import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

from compressai_runner.support.errors import InputError, describe, suggest


def search_in(*folders: Path) -> None:
    """Let modules be found in these folders, after the installed ones."""
    for folder in map(Path.resolve, folders):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    importlib.invalidate_caches()


def import_object(name: str, key: str) -> Any:
    """`package.module`, `package.module.Class` or `folder/file.py:Class`."""
    source, colon, attribute = name.partition(":")
    file = Path(source).expanduser() if source.endswith(".py") else None
    if file is not None:
        if not file.is_file():
            raise InputError(f"there is no file {file} (from {Path.cwd()}).", key)
        search_in(file.parent)
        name = f"{file.stem}{colon}{attribute}"
    try:
        found = pkgutil.resolve_name(name)
    except AttributeError as error:
        cure = describe(error)
        if error.name and name.endswith(error.name):
            # A module that fails to import also looks like a missing attribute of its package.
            public = [n for n in dir(error.obj) if not n.startswith("_")]
            cure = f"'{error.name}' is not there, or fails to import. {suggest(error.name, public)}"
        raise InputError(f"cannot import {name}: {cure}", key) from None
    except ModuleNotFoundError as error:
        raise InputError(
            f"cannot import {name}: {describe(error)}. Install it, or put it in the working "
            "directory or beside the config.",
            key,
        ) from None
    except Exception as error:
        raise InputError(f"cannot import {name}: {describe(error)}", key) from None
    if file is not None and Path(sys.modules[file.stem].__file__ or "").resolve() != file.resolve():
        raise InputError(f"another module is called '{file.stem}' already. Rename {file}.", key)
    return found
