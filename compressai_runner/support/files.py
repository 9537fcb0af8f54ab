"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote

from compressai_runner.support.errors import InputError


def typed_path(text: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for a `~name` that is no user."""
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.unlink(missing_ok=True)  # left by a kill, and perhaps a hard link to a good file
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    with _replacing(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    with atomic_writer(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=1) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def duplicate(source: Path, target: Path) -> None:
    """Give `target` the content of `source`, atomically, and at no cost where hard links exist."""
    with _replacing(target) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


def relative_name(tag: str) -> PurePosixPath:
    """A user's tag as a path that stays inside its folder. `urllib.parse.unquote` reverses it."""
    parts = [quote(part, safe=" ,=+@()", errors="replace") for part in tag.split("/") if part]
    return PurePosixPath(*("%2E" + p[1:] if p[0] == "." else p for p in parts or ["unnamed"]))


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock that ends with this process. Raises BlockingIOError if told not to wait.

    This is a POSIX record lock because, unlike `flock`, forked data workers do not inherit it:
    after kill -9 their few seconds of afterlife cannot turn the restarted run away.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.contextmanager
def claimed(folder: Path, by: str) -> Iterator[None]:
    """Keep others out of a folder under `root`. `by` is what they are called in the refusal."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError:
            message = f"another {by} is working on {folder}. Wait for it, or use another name."
            raise InputError(message) from None
        except OSError as error:
            raise InputError(f"cannot use {folder}: {error.strerror}.", "root") from None
        yield
