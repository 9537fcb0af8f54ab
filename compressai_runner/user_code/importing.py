"""Importing the user's code by the name that a config gives."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, describe, suggest
from compressai_runner.support.files import typed_path
from compressai_runner.user_code import forks, sources
from compressai_runner.user_code.compiled import compiled_cause
from compressai_runner.user_code.interception import intercepted, loaded_files
from compressai_runner.user_code.roots import Layout, find_layout
from compressai_runner.user_code.statements import file_of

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


def import_listed(config: Mapping[str, Any]) -> None:
    """Import the modules that a config lists under `imports`."""
    for module in config.get("imports", []):
        import_object(module, "imports")


def import_object(name: str, key: str) -> Any:
    """Import and return `package.module`, `package.module.Class` or `folder/file.py:Class`."""
    source, _, attributes = name.partition(":")
    if source.endswith(".py"):
        module = import_file(_find(typed_path(source), key), key)
    else:
        module, rest = _import_dotted(source, key)
        attributes = ".".join(filter(None, [*rest, attributes]))
    found: Any = module
    for attribute in filter(None, attributes.split(".")):
        if not hasattr(found, attribute):
            owner = source if found is module and ":" in name else getattr(found, "__name__", "it")
            cure = suggest(attribute, [each for each in dir(found) if not each.startswith("_")])
            raise InputError(f"cannot import {name}: {owner} has no '{attribute}'. {cure}", key)
        found = getattr(found, attribute)
    return found


def import_file(file: Path, key: str, layout: Layout | None = None) -> ModuleType:
    """Import a source file, unless it has run already. By default, its imports show its layout."""
    file = file.resolve()
    if module := loaded_files().get(file):
        return module
    layout, fork = layout or find_layout(file), forks.fork_for(file)
    homes = {name: home for name, home in layout.homes.items() if name != forks.PACKAGE}
    if fork:  # now, since the fork will be first on the path
        importlib.import_module(forks.PACKAGE)
    if fork and file.is_relative_to(fork.folder):
        parts = file.relative_to(fork.folder).with_suffix("").parts
        load = functools.partial(fork.load, [part for part in parts if part != "__init__"])
        root = fork.folder.parent
        search_in(root, *homes.values())
    else:
        load, root = functools.partial(importlib.import_module, layout.module), layout.root
        search_in(root, *homes.values(), file.parent)
    guard = sources.device_guard(files=sources.files_behind(file, root, homes.values()))
    with _importing(str(file), key, homes), _first_on_path(root), guard:
        module = load()
    origin = Path(getattr(module, "__file__", None) or "")
    if not origin.is_file() or origin.read_bytes() != file.read_bytes():
        raise InputError(f"another module is called '{layout.module}' already. Rename {file}.", key)
    return module


def loaded_file(name: str) -> Path | None:
    """Return the user's file that `module` or `file.py` means, if it is loaded. Nothing is run."""
    if name.endswith(".py"):
        files = [Path(folder, typed_path(name)) for folder in (Path(), *_searched)]
    else:
        files = [Path(getattr(sys.modules.get(name), "__file__", None) or "")]
    return next(filter(loaded_files().__contains__, map(Path.resolve, files)), None)


def _import_dotted(name: str, key: str) -> tuple[ModuleType, list[str]]:
    """Import the longest start of a dotted name that is a module. Return it and the other parts."""
    parts = name.split(".")
    if not all(parts):
        raise InputError(f"cannot import {name}. Write module.Class, or path/file.py:Class.", key)
    own = [file for n in range(len(parts), 0, -1) if (file := _own_file(parts[:n]))]
    files = sources.files_behind(own[0], own[0].parent, ()) if own else []
    with _importing(name, key, {}), sources.device_guard(files=files):
        module, rest = importlib.import_module(parts[0]), parts[1:]
        while rest and hasattr(module, "__path__"):
            inner = f"{module.__name__}.{rest[0]}"
            try:
                module, rest = importlib.import_module(inner), rest[1:]
            except ModuleNotFoundError as error:
                if error.name != inner:  # the module is there, but something that it needs is not
                    raise
                break
    if parts[0] == forks.PACKAGE and own and rest and not hasattr(module, rest[0]):
        depth = max(n for n in range(1, len(parts) + 1) if _own_file(parts[:n]))
        return import_file(own[0], key), parts[depth:]  # only the repository's fork has it
    return module, rest


def _own_file(parts: list[str]) -> Path | None:
    return next(filter(None, (file_of(folder.joinpath(*parts)) for folder in _searched)), None)


@contextlib.contextmanager
def _importing(name: str, key: str, homes: Mapping[str, Path]) -> Iterator[None]:
    """Intercept the block's imports, say what that changed, and explain any failure."""
    before = loaded_files()
    try:
        with intercepted(homes):
            yield
    except (Exception, SystemExit) as error:
        cure = compiled_cause(error) or _cure(error, homes)
        raise InputError(f"cannot import {name}: {describe(error)}{cure}", key) from error
    for line in sources.described(sources.adaptations(loaded_files().keys() - before.keys())):
        say(line)


def _cure(error: BaseException, homes: Mapping[str, Path]) -> str:
    if isinstance(error, SystemExit):
        return '. Put the lines that run as a script under `if __name__ == "__main__":`.'
    if not isinstance(error, ImportError) or not error.name:
        return ""
    top = error.name.partition(".")[0]
    if top.startswith(forks.PACKAGE):
        return (
            ". Neither the installed CompressAI nor a `compressai` folder in this repository has "
            "it. Keep the repository's folders together. If it changes CompressAI's C++ code, "
            "move that code into a package of another name."
        )
    loaded = getattr(sys.modules.get(top), "__dict__", {})
    place = loaded.get("__file__") or next(iter(loaded.get("__path__", ())), None)
    if top in homes and place and not Path(place).is_relative_to(homes[top]):
        return (
            f". '{top}' is loaded from {place} already, and not from {homes[top]}. Use one command "
            "for each repository, or rename one of the two."
        )
    if isinstance(error, ModuleNotFoundError):
        return ". Install it, or put it in the working directory or beside the config."
    return ""


def _find(file: Path, key: str) -> Path:
    """Return the file's absolute path, trying the working directory, then `search_in`'s folders."""
    places = (Path(folder, file) for folder in (Path(), *_searched))
    if found := next((place for place in places if place.is_file()), None):
        return found.absolute()
    raise InputError(f"there is no file {file} (from {Path.cwd()}).", key)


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
