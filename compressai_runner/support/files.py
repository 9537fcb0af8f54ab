"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote

import chardet
import platformdirs

from compressai_runner.support.errors import InputError, from_newer_release

#: The mark by which a command knows a picture or clip that it wrote, and may replace.
SOFTWARE = "compressai-runner"
CACHE_VARIABLE = "COMPRESSAI_RUNNER_CACHE"
# Unicode, and Windows' codes for Western, Japanese and Chinese text. With every code to
# choose from, a short table is often taken for a rare one.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252", "cp932", "gb18030"]


def typed_path(text: str | Path) -> Path:
    """Return a path that the user typed, with `~` expanded.

    `Path.expanduser` is not used because it raises for a `~name` that is not a user.
    """
    return Path(os.path.expanduser(text))


def cache_folder() -> Path:
    """Return the folder for what takes long to make, but can be made again."""
    return typed_path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir(SOFTWARE))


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
    """Open a temporary file that replaces `path` only once it is complete and synced to disk."""
    with _replacing(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> None:
    """Write text to `path` atomically, as UTF-8."""
    with atomic_writer(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Write a value to `path` atomically, as strict JSON."""
    write_text(path, to_json(value, indent=1) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialise a value as strict JSON, in which NaN and infinity become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def duplicate(source: Path, target: Path) -> None:
    """Copy `source` to `target` atomically, as a hard link if the file system allows it."""
    with _replacing(target) as partial:
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)


def relative_name(tag: str) -> PurePosixPath:
    """Turn a user's tag into a relative path that cannot leave its folder.

    `urllib.parse.unquote` reverses the escaping.
    """
    parts = [quote(part, safe=" ,=+@()", errors="replace") for part in tag.split("/") if part]
    return PurePosixPath(*("%2E" + p[1:] if p[0] == "." else p for p in parts or ["unnamed"]))


@contextlib.contextmanager
def locked(path: Path, wait: bool) -> Iterator[None]:
    """Hold a lock on `path` inside the block. The lock also ends if this process dies.

    If another process holds it and `wait` is false, `BlockingIOError` is raised. This is a POSIX
    record lock because, unlike `flock`, forked data workers do not inherit it. They live on for a
    few seconds after kill -9, and would otherwise lock out the restarted run.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.contextmanager
def claimed(folder: Path, by: str) -> Iterator[None]:
    """Lock a folder under `root` inside the block, or raise `InputError` if it is in use.

    `by` is what the error message calls the other holder, such as "process".
    """
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError:
            message = f"another {by} is working on {folder}. Wait for it, or use another name."
            raise InputError(message) from None
        except OSError as error:
            raise InputError(f"cannot use {folder}: {error.strerror}.", "root") from None
        yield


def slug(text: str) -> str:
    """Return the text in lower case, with `-` for all but letters and digits, for a file's name."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


class DamagedRecord(InputError):
    """A file is not the JSON record that it should be."""


def is_blank(file: Path) -> bool:
    """Return whether a file is there but empty or all zeros, as a power cut can leave it."""
    return file.is_file() and not file.read_bytes().strip(b"\0 \r\n")


def read_versioned(file: Path, version: int, if_damaged: str) -> dict[str, Any]:
    """Read one of our own JSON records, and refuse one whose format is later than `version`."""
    try:
        record = json.loads(file.read_bytes())
        is_newer = record["format_version"] > version
    except (ValueError, KeyError, TypeError):
        raise DamagedRecord(if_damaged) from None
    if is_newer:
        raise InputError(from_newer_release(file.parent))
    return record


def decoded_text(content: bytes, path: Path) -> str:
    """Return the text of a file that a user has saved, or raise InputError if it holds none."""
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise InputError(f"{path} is not text in an encoding that we know. Save it as UTF-8.")
    return content.decode(found["encoding"], "replace")
