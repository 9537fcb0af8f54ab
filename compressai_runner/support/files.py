"""Writing files so that a kill or a full disk never leaves half of one."""

import contextlib
import fcntl
import io
import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import quote

import chardet
import platformdirs

from compressai_runner.support.errors import InputError, from_newer_release, naming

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


class _Partial(io.FileIO):
    """Remembers a write that failed, which libraries report in their own ways, or not at all."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise

    def fileno(self) -> int:
        raise io.UnsupportedOperation  # or Pillow and NumPy would write past `write`


@contextlib.contextmanager
def atomic_writer(
    path: Path, *, name: Path | None = None, replace: Callable[[Path, Path], None] = os.replace
) -> Iterator[IO[bytes]]:
    """Open a file of this writer's own, which replaces `path` once it is whole and synced to disk.

    A failure raises `WriteError`, which calls the file by `name`, if there is one.
    """
    with contextlib.ExitStack() as stack:
        with naming(name or path):
            partial, descriptor = _own_partial(path, stack)
        raw = stack.enter_context(_Partial(descriptor, "w", closefd=False))
        raw.name = str(partial)  # tifffile takes no descriptor for a name
        try:
            yield (file := io.BufferedWriter(raw))
        except Exception:
            if not raw.failure:
                raise
        with naming(name or path):
            if raw.failure:
                raise raw.failure
            file.flush()
            os.fsync(descriptor)
            replace(partial, path)


def _own_partial(path: Path, stack: contextlib.ExitStack) -> tuple[Path, int]:
    """Create a hidden file beside `path` that no other writer has, and delete those of dead ones.

    They are numbered, and not named at random, so that no large folder has to be listed.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for partial in itertools.takewhile(os.path.lexists, _partial_names(path)):
        with contextlib.suppress(OSError), _held(partial, 0, fcntl.LOCK_NB):
            pass
    names = _partial_names(path)
    while True:
        partial = next(names)
        with contextlib.suppress(FileExistsError):
            return partial, stack.enter_context(_held(partial, os.O_CREAT | os.O_EXCL))


def _partial_names(path: Path) -> Iterator[Path]:
    return (path.with_name(f".{path.name}.partial{number or ''}") for number in itertools.count())


@contextlib.contextmanager
def _held(path: Path, flags: int, lock_flags: int = 0) -> Iterator[int]:
    """Open and lock a file for the block, and then delete it unless it has been renamed.

    Unlike the lock of `locked`, `flock` holds between threads, and when the file is opened again.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | lock_flags)
            except OSError:
                if lock_flags:  # otherwise, a file system without locks must still be of use
                    raise
            if _is_at(descriptor, path):  # or else its last holder has deleted it
                try:
                    yield descriptor
                finally:
                    if _is_at(descriptor, path):
                        path.unlink()
                return
        finally:
            with contextlib.suppress(OSError):  # a forked worker may have the file open too
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def locked_in_passing(path: Path) -> Iterator[None]:
    """Make other writers of `path` wait for the block, with a lock that leaves no file behind."""
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _held(path.with_name(f".{path.name}.turn"), os.O_CREAT):
            yield


def write_text(path: Path, text: str) -> None:
    """Write text to `path` atomically, as UTF-8."""
    with atomic_writer(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    """Write a value to `path` atomically, as strict JSON."""
    with atomic_writer(path) as file:
        file.write(json_file(value))


def json_file(value: Any) -> bytes:
    """Return the content of a file that holds a value as strict JSON."""
    return f"{to_json(value, indent=1)}\n".encode()


def to_json(value: Any, indent: int | None = None) -> str:
    """Serialise a value as strict JSON, in which NaN and infinity become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)


def duplicate(source: Path, target: Path) -> None:
    """Copy `source` to `target` atomically, as a hard link if the file system allows it."""
    link = target.with_name(f".{target.name}.link")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)  # left by a kill
        os.link(source, link)
        os.replace(link, target)
        link.unlink(missing_ok=True)  # which a rename leaves if both are one file already
    except OSError:
        with source.open("rb") as content, atomic_writer(target) as file:
            shutil.copyfileobj(content, file)


def relative_name(tag: str) -> PurePosixPath:
    """Turn a user's tag into a relative path that cannot leave its folder.

    `urllib.parse.unquote` reverses the escaping.
    """
    parts = [quote(part, safe=" ,=+@()", errors="replace") for part in tag.split("/") if part]
    return PurePosixPath(*("%2E" + p[1:] if p[0] == "." else p for p in parts or ["unnamed"]))


@contextlib.contextmanager
def locked(path: Path, *, wait: bool, shared: bool = False) -> Iterator[None]:
    """Hold a lock on `path` inside the block. The lock also ends if this process dies.

    If another process holds it and `wait` is false, `BlockingIOError` is raised. This is a POSIX
    record lock because, unlike `flock`, forked data workers do not inherit it. They live on for a
    few seconds after kill -9, and would otherwise lock out the restarted run.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a+") as file:
        try:
            fcntl.lockf(file, kind if wait else kind | fcntl.LOCK_NB)
        except PermissionError as error:  # how some file systems say that it is taken
            raise BlockingIOError(*error.args) from None
        yield


@contextlib.contextmanager
def claimed(path: Path, refusal: str, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock under `root` inside the block, or raise `InputError(refusal)` if it is taken."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path, wait=False, shared=shared))
        except BlockingIOError:
            raise InputError(refusal) from None
        except OSError as error:
            raise InputError(f"cannot use {path.parent}: {error.strerror}.", "root") from None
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
