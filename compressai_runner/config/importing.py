"""Importing the user's code by the name that a config gives."""

import contextlib
import importlib
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, describe, suggest
from compressai_runner.support.files import typed_path

# The folders given to `search_in`, with the most recent first.
_searched: list[Path] = []


def search_in(*folders: Path) -> None:
    """Append these folders to `sys.path`, so that installed modules take precedence."""
    for folder in map(Path.resolve, folders):
        if str(folder) not in sys.path:
            _warn_of_shadowed_modules(folder)
            sys.path.append(str(folder))
        _searched[:] = dict.fromkeys([folder, *_searched])
    importlib.invalidate_caches()


def import_object(name: str, key: str) -> Any:
    """Import and return `package.module`, `package.module.Class` or `folder/file.py:Class`."""
    source, colon, attribute = name.partition(":")
    if not source.endswith(".py"):
        return _resolve(name, key)
    file = _find(typed_path(source), key)
    root, module = _as_module(file)
    search_in(file.parent, root)
    with _first_on_path(root if "." in module else file.parent):
        loaded = _resolve(module, key)
    origin = Path(getattr(loaded, "__file__", None) or "")
    if not origin.is_file() or origin.read_bytes() != file.read_bytes():
        raise InputError(f"another module is called '{module}' already. Rename {file}.", key)
    return _resolve(f"{module}{colon}{attribute}", key)


def _find(file: Path, key: str) -> Path:
    """Return the file's absolute path, trying the working directory, then `search_in`'s folders."""
    places = (Path(folder, file) for folder in (Path(), *_searched))
    if found := next((place for place in places if place.is_file()), None):
        return found.absolute()
    raise InputError(f"there is no file {file} (from {Path.cwd()}).", key)


def _as_module(file: Path) -> tuple[Path, str]:
    """Return the folder above the file's package, if any, and the name to import the file by."""
    is_relative = re.search(rb"^\s*from\s+\.", file.read_bytes(), re.MULTILINE)
    above = file.parents[1:] if is_relative else file.parents
    root = next((f for f in above if not (f / "__init__.py").exists()), file.parent)
    dotted = ".".join(file.relative_to(root).with_suffix("").parts)
    return root, dotted if is_relative else file.stem


@contextlib.contextmanager
def _first_on_path(folder: Path) -> Iterator[None]:
    """Put `folder` first on `sys.path` inside the block, as Python does for a script.

    The folder's own `utils.py` is then imported, and not an installed package of that name.
    """
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _warn_of_shadowed_modules(folder: Path) -> None:
    """Warn if a module in `folder` is hidden by a different, loaded module of the same name.

    Two papers' folders may each have a `layers.py`, and a process can import only one of them.
    """
    for name, module in list(sys.modules.items()):
        if "." not in name and (loaded := getattr(module, "__dict__", {}).get("__file__")):
            first = Path(loaded)
            home = first.parents[1] if first.name == "__init__.py" else first.parent
            twin = folder / first.relative_to(home)
            both = home in _searched and twin.is_file() and first.is_file()
            if both and twin.read_bytes() != first.read_bytes():
                warn(f"{first} is loaded, so {twin} is not. Use one command for each folder.")


def _resolve(name: str, key: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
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
