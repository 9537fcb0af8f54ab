"""Loads a repository's own copy of CompressAI beside the installed one.

Some papers put their model into a changed copy of the `compressai` package. A process can hold only
one package of that name, and the runner needs the installed one. So the copy is loaded under
another name, and the `import compressai` statements of that repository are sent to it.
"""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from compressai_runner.support.errors import is_users_file
from compressai_runner.user_code.roots import folders_around
from compressai_runner.user_code.statements import file_of

PACKAGE = "compressai"
ALIAS = "compressai_fork"
# Two builds of these cannot be loaded into one process.
_COMPILED = (["ans"], ["_CXX"])


@dataclass(frozen=True)
class Fork:
    """A folder named `compressai`. What it lacks is taken from the installed CompressAI."""

    folder: Path

    def load(self, parts: list[str]) -> ModuleType:
        """Import the module that `compressai.<parts>` means inside this repository."""
        with _own_data_pipes():
            return self._load(parts)

    def _load(self, parts: list[str]) -> ModuleType:
        if parts:
            name = ".".join([self.load([]).__name__, *parts])
            self.load(parts[:-1])
        else:
            name = self._load_package()
        if not self._has(parts):
            sys.modules[name] = _installed(parts)
            return sys.modules[name]
        module = importlib.import_module(name)
        vars(module).setdefault("__getattr__", functools.partial(self._missing, parts))
        return module

    def _has(self, parts: list[str]) -> bool:
        path = self.folder.joinpath(*parts)
        return parts not in _COMPILED and (path.is_dir() or file_of(path) is not None)

    def _missing(self, parts: list[str], name: str) -> Any:
        """Return an attribute that one of the fork's modules does not define."""
        if not name.startswith("__"):
            if self._has([*parts, name]):
                return self.load([*parts, name])
            try:
                return getattr(_installed(parts), name)
            except ModuleNotFoundError:
                pass
        raise AttributeError(f"{self.folder.joinpath(*parts)} has no {name!r}")

    def _load_package(self) -> str:
        """Run the fork's `__init__.py`, once, and return the name that the package is loaded as."""
        for number in itertools.count(1):
            name = f"{ALIAS}{number}" if number > 1 else ALIAS
            if name not in sys.modules:
                break
            if list(sys.modules[name].__path__) == [str(self.folder)]:
                return name
        start = self.folder / "__init__.py"
        loader = importlib.machinery.SourceFileLoader(name, str(start)) if start.exists() else None
        spec = importlib.machinery.ModuleSpec(name, loader, origin=str(start), is_package=True)
        spec.submodule_search_locations, spec.has_location = [str(self.folder)], bool(loader)
        sys.modules[name] = package = importlib.util.module_from_spec(spec)
        try:
            if loader:
                loader.exec_module(package)
        except BaseException:
            for loaded in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[loaded]
            raise
        return name


@contextlib.contextmanager
def _own_data_pipes() -> Iterator[None]:
    """Keep what the block registers as data pipes apart, since torch refuses a name twice.

    Every recent CompressAI registers its point-cloud transforms so, through torch_geometric.
    """
    from torch.utils.data import IterDataPipe  # here, since a config must not wait for torch

    usual, IterDataPipe.functions = IterDataPipe.functions, {}
    try:
        yield
    finally:
        IterDataPipe.functions = usual


def fork_for(file: Path) -> Fork | None:
    """Return the fork that a file lies in, or that lies beside it in its repository."""
    if not is_users_file(str(file)):
        return None
    for folder in folders_around(file):
        inside = folder.name == PACKAGE and _is_package(folder, file)
        if inside or (folder / PACKAGE / "__init__.py").is_file():
            fork = folder if inside else folder / PACKAGE
            return None if _is_installed(fork) else Fork(fork)
    return None


def _is_package(folder: Path, file: Path) -> bool:
    """Tell the package from a project's folder that is merely called `compressai`."""
    if (folder / "__init__.py").is_file():
        return True
    return file.parent != folder and (folder / "models").is_dir()


def _is_installed(folder: Path) -> bool:
    spec = importlib.util.find_spec(PACKAGE)
    return any(map(folder.samefile, (spec and spec.submodule_search_locations) or ()))


def _installed(parts: list[str]) -> ModuleType:
    return importlib.import_module(".".join([PACKAGE, *parts]))
