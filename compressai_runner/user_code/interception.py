"""Changes what `import` does while the user's code is loaded, and changes it back afterwards."""

import builtins
import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from compressai_runner.support.errors import is_users_file
from compressai_runner.support.patching import patched
from compressai_runner.user_code import forks, old_names

_usual_import = builtins.__import__


class _Statements:
    """Stands in for `__import__`. It gives each file the CompressAI that it was written for."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo
        self._asker = Path()

    def __call__(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        importer = str((globals or {}).get("__name__")).partition(".")[0]
        in_fork = importer.startswith(forks.ALIAS)
        if in_fork:
            _keep_intercepting(globals)
        own = in_fork and level > 0
        theirs = not level and name.partition(".")[0] == forks.PACKAGE
        if not (own or theirs) or importer in (forks.PACKAGE, "compressai_runner", "None"):
            return _usual_import(name, globals, locals, fromlist, level)
        file = Path(globals.get("__file__") or "unnamed").resolve()
        if fork := forks.fork_for(file):
            _keep_intercepting(globals)
            name = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
            parts = name.split(".")[1:]
            fork.load(parts)
            name, level = ".".join([fork.load([]).__name__, *parts]), 0
        else:
            _usual_import(name, globals, locals, (), level)
        self._asker = file
        old_names.supply(self._undo, lambda: self._asker)
        return _usual_import(name, globals, locals, fromlist, level)


@contextlib.contextmanager
def _statements_intercepted() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not isinstance(builtins.__import__, _Statements):
            undo.enter_context(patched(builtins, "__import__", _Statements(undo)))
        yield


def _late_import(*arguments: Any, **named: Any) -> ModuleType:
    with _statements_intercepted():
        return builtins.__import__(*arguments, **named)


def _keep_intercepting(module: dict[str, Any]) -> None:
    """Send the imports inside this module's functions to its fork too, whenever they run.

    A function keeps the builtins that its module had when the function was defined.
    """
    given = module.get("__builtins__")
    if not (isinstance(given, dict) and given.get("__import__") is _late_import):
        module["__builtins__"] = vars(builtins) | {"__import__": _late_import}


class _Finder(importlib.abc.Loader):
    """Finds top-level modules in the folders chosen for them, and keeps a file from running twice.

    `sys.path` cannot do the first: wherever it lies there, a folder without `__init__.py` loses to
    any other module of its name.
    """

    def __init__(self, homes: Mapping[str, Path]) -> None:
        self._homes = homes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        home = self._homes.get(name)
        spec = importlib.machinery.PathFinder.find_spec(name, [str(home)] if home else path)
        file = spec and spec.submodule_search_locations is None and spec.origin
        if file and is_users_file(file) and Path(file).resolve() in loaded_files():
            return importlib.machinery.ModuleSpec(name, self, origin=file)
        return spec if home else None

    def exec_module(self, module: Any) -> None:
        """Give the module that has run already its second name."""
        sys.modules[module.__name__] = loaded_files()[Path(module.__spec__.origin).resolve()]


def loaded_files() -> dict[Path, ModuleType]:
    """Return the user's modules that have been imported, by their files."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_script = name in ("__main__", "__mp_main__")
        if isinstance(file, str) and not is_script and (path := _users_path(file)):
            found[path] = module
    return found


@functools.cache
def _users_path(file: str) -> Path | None:
    return Path(file).resolve() if os.path.isabs(file) and is_users_file(file) else None


@contextlib.contextmanager
def intercepted(homes: Mapping[str, Path]) -> Iterator[None]:
    """Import as the user's code expects inside the block. `homes` is that of a `Layout`."""
    sys.meta_path.insert(0, finder := _Finder(homes))
    try:
        with _statements_intercepted():
            yield
    finally:
        sys.meta_path.remove(finder)
