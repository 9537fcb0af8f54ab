"""Works out, from a file's imports, which folder its authors run it from.

Research code seldom has `__init__.py` files to show where its packages begin. But `from ..layers`
says how deep the file lies, and `from src.layers` names a folder that its root must hold.
"""

import collections
import stat
import sys
from dataclasses import dataclass
from pathlib import Path

from compressai_runner.support.errors import is_users_file
from compressai_runner.user_code.statements import Import, imports_in

MAX_LEVELS_UP = 5


@dataclass(frozen=True)
class Layout:
    """Says how to import one file."""

    #: The file's module name, and the folder from which that name starts.
    module: str
    root: Path
    #: The folder that holds each top-level module which the file needs, by that module's name.
    homes: dict[str, Path]


def folders_around(file: Path) -> list[Path]:
    """List the file's folder, and those above it that may belong to the same repository.

    The list ends at a git checkout's top, and before a shared folder such as /tmp, in which anyone
    could have left a module.
    """
    folders = [file.parent]
    for folder in file.parents[1 : 1 + MAX_LEVELS_UP]:
        if (folders[-1] / ".git").exists() or folder.stat().st_mode & stat.S_ISVTX:
            break
        folders.append(folder)
    return folders


def find_layout(file: Path) -> Layout:
    """Choose the name to import `file` by, and the folders in which to find what it imports."""
    folders = folders_around(file)
    absolute, package = _follow_imports(file, folders)
    local = {top: found for top, found in absolute.items() if not _is_installed(found)}
    root = _root(file, folders, local, package)
    # A file in a package is not run as a script, so its siblings are not top-level modules first.
    order = folders if root == file.parent else [root, *folders[1:], file.parent]
    homes = {top: home for top, found in local.items() if (home := _home(found, order))}
    roots = [root, *homes.values()]
    # As for a script, a root's own `datasets/` comes before an installed package of that name.
    shadowing = {top: _home(absolute[top], roots) for top in absolute.keys() - local.keys()}
    homes |= {top: home for top, home in shadowing.items() if home}
    parts = file.relative_to(root).with_suffix("").parts
    parts = parts[:-1] if parts[-1] == "__init__" else parts
    return Layout(".".join(parts), root, homes | {parts[0]: root})


def _follow_imports(file: Path, folders: list[Path]) -> tuple[dict[str, set[Import]], Path | None]:
    """Collect the absolute imports of a file and of the files near it that it imports.

    Return them by top-level name, and the highest folder above the file that must be a package.
    """
    absolute: dict[str, set[Import]] = collections.defaultdict(set)
    packages = [file.parent] if file.stem == "__init__" else []
    waiting, seen = [file], {file}
    while waiting:
        current = waiting.pop()
        for each in imports_in(current):
            if each.level:
                starts = [each.start_in(current)]
                packages += [start for start in starts if start in file.parents]
            elif each.parts[0] != "compressai":  # forks.py decides which one that is
                starts = folders
                absolute[each.parts[0]].add(each)
            else:
                continue
            new = {found for start in starts for found in each.files_under(start)} - seen
            seen |= new
            waiting += new
    return absolute, min(packages, key=lambda folder: len(folder.parts), default=None)


def _is_installed(imports: set[Import]) -> bool:
    """Return whether Python or an installed package provides all these imports of one name."""
    installed = [Path(entry) for entry in sys.path if entry and not is_users_file(f"{entry}/")]
    return all(
        each.parts[0] in sys.stdlib_module_names or any(map(each.files_under, installed))
        for each in imports
    )


def _root(
    file: Path, folders: list[Path], imports: dict[str, set[Import]], package: Path | None
) -> Path:
    """Return the folder from which the file's module name starts.

    Where other files import its package by name, it must have the same name, or it would run twice.
    """
    for folder in folders[1:]:
        names = {file.relative_to(folder).parts[0], file.stem}
        named = (each for name in names for each in imports.get(name, ()))
        high_enough = package is None or folder in package.parents
        if high_enough and any(each.files_under(folder) for each in named):
            return folder
    if package is None:
        return file.parent
    above = (f for f in package.parents if "." in f.name or not (f / "__init__.py").exists())
    return next(above, package.parent)


def _home(imports: set[Import], folders: list[Path]) -> Path | None:
    """Return the first folder in which the most of these imports succeed, if any does."""
    counts = {folder: sum(bool(each.files_under(folder)) for each in imports) for folder in folders}
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] else None
