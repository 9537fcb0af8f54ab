"""Finds the source files that a model, or any other object, is made of."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from compressai_runner.support.errors import is_users_file
from compressai_runner.user_code import forks, old_names
from compressai_runner.user_code.main_module import Excerpt, is_notebook
from compressai_runner.user_code.statements import Import, imports_in

_LIBRARIES = {"torch", "compressai", "compressai_runner", "catalyst", *sys.stdlib_module_names}
# Such as `x.cuda()` and `device="cuda"`, but not `"cuda" if torch.cuda.is_available() else "cpu"`.
_NAMES_CUDA = re.compile(
    rb"""^(?![^#\n]*is_available)[^#\n]*(\.cuda\s*\(|["']cuda|cuda\.\w+Tensor)""", re.MULTILINE
)


def definitions_of(*objects: Any) -> list[Any]:
    """Return the functions among these objects, and the classes of the rest and of their layers.

    A notebook has no file whose imports could be read, so what its code imports is added.
    """
    parts = [p for o in objects for p in (o.modules() if "_modules" in _vars(o) else [o])]
    parts = [part.func if isinstance(part, functools.partial) else part for part in parts]
    classes = {part if isinstance(part, type) else type(part) for part in parts}
    found = [*filter(inspect.isroutine, parts), *{base for cls in classes for base in cls.__mro__}]
    return found + Excerpt(found).imported if is_notebook() else found


def modules_of(*objects: Any) -> dict[str, Path]:
    """Return the files, by module name, that define these objects, their layers and base classes.

    Those of Python, torch, CompressAI, Catalyst and this package are left out.
    """
    names = {str(getattr(each, "__module__", "")) for each in definitions_of(*objects)}
    files = {
        name: _vars(sys.modules.get(name)).get("__file__") or ""
        for name in sorted(names)
        if name.partition(".")[0] not in _LIBRARIES
    }
    return {
        name: Path(file).resolve()
        for name, file in files.items()
        if file.endswith(".py") and Path(file).is_file()
    }


def _vars(value: Any) -> Any:
    return getattr(value, "__dict__", {})


def source_files(*objects: Any) -> dict[str, Path]:
    """Return the user's files that define these objects, and all of theirs that those import.

    The keys are paths from the folder that each is imported from, such as `src/models/net.py`.
    """
    waiting: list[tuple[Path, Path]] = []
    for name, file in modules_of(*objects).items():
        if is_users_file(str(file)):
            root = root_of(name, file)
            packages = Import(file.relative_to(root).with_suffix("").parts).files_under(root)
            waiting += [(each, root) for each in (file, *packages)]
    return _with_imports(waiting)


def definition_of(factory: Any) -> tuple[Path, str] | None:
    """Return the user's file and the name by which a class or function can be imported, if any."""
    name, module = getattr(factory, "__qualname__", ""), getattr(factory, "__module__", "")
    found = functools.reduce(
        lambda o, n: getattr(o, n, None), name.split("."), sys.modules.get(module)
    )
    file = _vars(sys.modules.get(module)).get("__file__")
    is_own = found is factory and file and is_users_file(file) and module != "__main__"
    return (Path(str(file)).resolve(), name) if is_own else None


def files_behind(file: Path, root: Path, homes: Iterable[Path]) -> list[Path]:
    """Return a file that has not been imported yet, and the user's files that it imports."""
    return list(_with_imports([(file, root)], homes).values())


def root_of(module: str, file: Path) -> Path:
    """Return the folder from which a loaded module's name starts."""
    return file.parents[module.count(".") + (file.stem == "__init__")]


def _with_imports(waiting: list[tuple[Path, Path]], homes: Iterable[Path] = ()) -> dict[str, Path]:
    folders = [*homes, *(Path(p) for p in sys.path if p and is_users_file(f"{p}/"))]
    found: dict[str, Path] = {}
    while waiting:
        file, root = waiting.pop()
        if file.is_relative_to(root) and (key := file.relative_to(root).as_posix()) not in found:
            found[key] = file.resolve()
            for each in imports_in(file):
                waiting += _imported(each, file, root, folders)
    return dict(sorted(found.items()))


def _imported(each: Import, file: Path, root: Path, folders: list[Path]) -> list[tuple[Path, Path]]:
    """Return the user's files that an import runs, each with the folder that its name starts at."""
    if each.level:
        return [(found, root) for found in each.files_under(each.start_in(file))]
    if each.parts[0] == forks.PACKAGE:
        fork = forks.fork_for(file)
        folders = [fork.folder.parent] if fork else []
    elif each.parts[0] in sys.modules:
        loaded = _vars(sys.modules[each.parts[0]])
        places = loaded.get("__path__") or filter(None, [loaded.get("__file__")])
        folders = [Path(place).parent for place in places if is_users_file(f"{place}/")]
    for folder in folders:
        if files := each.files_under(folder):
            return [(found, folder) for found in files]
    return []


def adaptations(files: Iterable[Path]) -> dict[str, list[str]]:
    """Return how these files' imports were changed, as `old_names` and `forks`, if they were."""
    files = list(files)
    starts = (_vars(m).get("__path__") for n, m in list(sys.modules.items()) if _is_fork(n))
    folders = [path[0] for path in starts if any(file.is_relative_to(path[0]) for file in files)]
    found = {"old_names": old_names.supplied_to(files), "forks": folders}
    return {kind: names for kind, names in found.items() if names}


def _is_fork(module: str) -> bool:
    return module.startswith(forks.ALIAS) and "." not in module


def described(found: dict[str, list[str]]) -> Iterator[str]:
    """Yield a line for each of the `adaptations`."""
    if names := found.get("old_names"):
        yield f"code: supplied names from an earlier CompressAI: {', '.join(names)}"
    for folder in found.get("forks", ()):
        yield f"code: its `compressai` is {folder}, with the installed release's compiled coder"


def names_cuda(*objects: Any) -> bool:
    """Return whether these objects' source puts tensors on a GPU without asking if there is one."""
    return any(map(_NAMES_CUDA.search, _texts(objects)))


def device_guard(*objects: Any, files: Iterable[Path] = ()) -> contextlib.AbstractContextManager:
    """Return a context in which these objects' CUDA calls run on the CPU, if there is no GPU.

    It does nothing unless their source names CUDA, since it slows each torch call a little.
    """
    if not (texts := [text for text in _texts(objects, files) if b"cuda" in text]):
        return contextlib.nullcontext()
    # Here, since configs import this module and must not wait for torch.
    from compressai_runner.support.cuda_on_cpu import cuda_on_cpu

    return cuda_on_cpu(any(map(_NAMES_CUDA.search, texts)))


def _texts(objects: Any, files: Iterable[Path] = ()) -> list[bytes]:
    files = {*files, *modules_of(*objects).values(), *source_files(*objects).values()}
    return [file.read_bytes() for file in files]
