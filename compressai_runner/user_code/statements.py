"""Reads a source file's import statements without running it, and follows them on disk."""

import ast
import functools
import warnings
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Import:
    """One import, such as `from ..layers.gdn import GDN`."""

    #: The parts of the module's name, such as `("layers", "gdn")`.
    parts: tuple[str, ...]
    #: The names that it takes from the module, which may be modules themselves.
    names: tuple[str, ...] = ()
    #: The number of leading dots.
    level: int = 0

    def files_under(self, folder: Path) -> list[Path]:
        """Return the files that this import runs if it starts at `folder`, or [] if it fails."""
        target = folder.joinpath(*self.parts)
        modules = [target, *(target / name for name in self.names)]
        found = [file for module in modules if (file := file_of(module))]
        packages = (folder.joinpath(*self.parts[:n]) for n in range(1, len(self.parts)))
        starts = [package / "__init__.py" for package in packages] if found else []
        return [*filter(Path.is_file, starts), *found]

    def start_in(self, file: Path) -> Path:
        """Return the package's folder at which this relative import in `file` starts."""
        return file.parents[min(self.level, len(file.parents)) - 1]


def file_of(module: Path) -> Path | None:
    """Return the source file of the package or module at this path, which has no suffix."""
    return next(filter(Path.is_file, [module / "__init__.py", Path(f"{module}.py")]), None)


def imports_in(file: Path) -> tuple[Import, ...]:
    """List a file's imports, including those inside functions."""
    try:
        return _imports(file.read_bytes())
    except OSError:
        return ()


def parsed(source: bytes) -> ast.Module:
    """Return a file's syntax tree, which is empty if it has none. Importing it reports why."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that of an invalid escape, which importing gives
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError):
            return ast.Module([], [])


@functools.lru_cache(maxsize=1024)
def _imports(source: bytes) -> tuple[Import, ...]:
    found = []
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Import):
            found += [Import(tuple(alias.name.split("."))) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parts = tuple(node.module.split(".")) if node.module else ()
            found.append(Import(parts, tuple(alias.name for alias in node.names), node.level))
    return tuple(found)
