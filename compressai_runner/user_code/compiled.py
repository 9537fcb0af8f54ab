"""Tells when an error comes from a repository's compiled code, which seldom says so itself."""

import re
import sys
import traceback
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from compressai_runner.support.errors import is_users_file

_LIBRARIES = (".so", ".pyd")
_LEVELS_UP = 5


def compiled_cause(error: BaseException | None) -> str:
    """Return a sentence to put after the error, if compiled code led to it, and else nothing."""
    if error is None:
        return ""
    if _compiles_cuda(error) and not sys.modules["torch"].cuda.is_available():
        return (
            ". It compiles a CUDA kernel, and this machine has no GPU. Run it on one that has a "
            "GPU and nvcc, or replace that layer by one in plain torch."
        )
    if isinstance(error, ImportError) and (library := _library_of(error)):
        return (
            f". {library} was built for another Python or torch; this Python takes "
            f"*{EXTENSION_SUFFIXES[0]}. Build it again here, as the repository says."
        )
    # Such code often catches the first error, and raises one of its own.
    return compiled_cause(error.__cause__ or error.__context__)


def _compiles_cuda(error: BaseException) -> bool:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__") == "torch.utils.cpp_extension":
            given = frame.f_locals
            if given.get("cuda_sources") or re.search(r"\.cu\b", str(given.get("sources"))):
                return True
    return False


def _library_of(error: ImportError) -> Path | None:
    """Return the compiled module that failed to load, or lies where the missing one would."""
    if str(error.path).endswith(_LIBRARIES) and "cannot import name" not in str(error):
        return Path(str(error.path))
    *packages, name = str(error.name).split(".") + re.findall(r"import name '(\w+)'", str(error))
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    found = (
        each
        for file in [*filter(is_users_file, files)][-1:]
        for folder in Path(file).parents[:_LEVELS_UP]
        for start in range(len(packages) + 1)
        for each in folder.joinpath(*packages[start:]).glob(f"{name}.*")
    )
    return next((each for each in found if each.suffix in _LIBRARIES), None)
