"""Puts a model's source files into a bundle, and imports them from one."""

import atexit
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, Strict, model_validator
from torch import nn

from compressai_runner.support.errors import InputError
from compressai_runner.support.secrets import line_of_secret
from compressai_runner.user_code import forks
from compressai_runner.user_code.importing import import_file
from compressai_runner.user_code.reach import module_of
from compressai_runner.user_code.roots import Layout
from compressai_runner.user_code.sources import definition_of, source_files

MAX_FILES, MAX_BYTES = 5000, 100_000_000
_PART = r"[^./\\\x00][^/\\\x00]*"  # which cannot be `..`
_SourcePath = Annotated[str, Field(pattern=rf"^({_PART}/)*{_PART}\.py$", max_length=250)]


class Code(BaseModel):
    """The source of a bundle's model."""

    model_config = ConfigDict(strict=True)

    #: The files, by their paths from the folder that they are imported from.
    files: Annotated[
        dict[_SourcePath, Annotated[bytes, Strict(False)]], Field(max_length=MAX_FILES)
    ]
    #: The file that has the model's class or function, and the name of that.
    file: str
    name: str

    @model_validator(mode="after")
    def _is_whole(self) -> "Code":
        if self.file not in self.files or sum(map(len, self.files.values())) > MAX_BYTES:
            raise ValueError
        return self

    def content(self) -> dict[str, Any]:
        """Return what to save. `weights_only` reads an empty bytearray, but no empty bytes."""
        return dict(self) | {"files": {path: bytearray(each) for path, each in self.files.items()}}


def collect(factory: Any, model: nn.Module) -> Code:
    """Gather the files that define a model, and the user's files that those import."""
    files, definition = source_files(factory, model), definition_of(factory)
    path = definition and next((key for key in files if files[key] == definition[0]), None)
    if not (definition and path):
        raise InputError(
            f"--with-code needs {type(model).__name__} to be built by a class or a function at the "
            "top of a file of yours, which is not an installed package or the script being run."
        )
    content = {key: file.read_bytes() for key, file in files.items()}
    if len(content) > MAX_FILES or sum(map(len, content.values())) > MAX_BYTES:
        limits = f"{MAX_FILES:,} files or {MAX_BYTES // 10**6} MB"
        raise InputError(f"the model's code has over {limits}. Export it without --with-code.")
    for key, source in content.items():
        if line := line_of_secret(source.decode(errors="replace")):
            raise InputError(
                f"{files[key]}:{line} seems to hold a password, a token or a private path. Read it "
                "from os.environ there, or export without --with-code."
            )
    return Code(files=content, file=path, name=definition[1])


def load(code: Code, bundle: Path) -> str:
    """Run a bundle's code, and return the `type` by which a config would name its model."""
    for path, source in code.files.items():
        if path.startswith(f"{forks.PACKAGE}/"):  # each fork is loaded under a name of its own
            continue
        loaded = getattr(sys.modules.get(_module_of(path)), "__file__", None)
        if loaded and not (Path(loaded).is_file() and Path(loaded).read_bytes() == source):
            raise InputError(
                f"{bundle} has its own {path}, and another is loaded already, from {loaded}. "
                "Open it in a command of its own."
            )
    try:
        root = _unpacked(tuple(code.files.items()))
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise InputError(f"{bundle} has no valid 'code'. Export it again.") from None
    homes = {_module_of(path).partition(".")[0]: root for path in code.files}
    module = import_file(root / code.file, "model", Layout(_module_of(code.file), root, homes))
    return f"{module.__file__}:{code.name}"


def _module_of(path: str) -> str:
    return ".".join(module_of(path))


@functools.cache
def _unpacked(files: tuple[tuple[str, bytes], ...]) -> Path:
    """Write the files to a private folder, which lasts as long as the process."""
    root = Path(tempfile.mkdtemp(prefix="bundle-")).resolve()
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for path, source in files:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(source)
    return root
