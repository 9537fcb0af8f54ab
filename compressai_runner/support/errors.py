"""The two kinds of failure that are reported without a traceback."""

import contextlib
import difflib
import errno
import glob
import os
import sysconfig
import traceback
from collections.abc import Iterable, Iterator

# Python's own modules, and the packages that `pip install --target` has put on PYTHONPATH.
_ON_PATH = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
_TARGETS = [each for each in _ON_PATH if glob.glob("*.dist-info", root_dir=each)]
_INSTALLED = tuple(f"{folder}/" for folder in (sysconfig.get_path("stdlib"), *_TARGETS))


class InputError(ValueError):
    """An error in something that the user can fix, such as a config, a file or an argument.

    The command line prints it without a traceback, and exits with status 2.

    Args:
        message: What is wrong, and how to fix it.
        key: The dotted config key at fault, if any. It is put before the message, and kept as the
            attribute `key`.
    """

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.key = key


class UntrustedCode(InputError):
    """A file names code to import, and the user has not allowed that."""


class RunError(RuntimeError):
    """An error that stops a run after it has started, such as a checkpoint that fails to save.

    The command line prints it without a traceback, and exits with status 1.
    """


class Diverged(RunError):
    """A run has diverged, and cannot or may not go back."""


class WriteError(RunError, OSError):
    """A file cannot be written. The text names it and the cause."""


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Report an `OSError` from the block as a failure to write `path`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {path}: {explained(error)}") from error


def explained(error: OSError) -> str:
    """Return an `OSError`'s cause in words, with the cure if that is known."""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    cure = " Make room, and run the same command again." if is_full else ""
    return f"{error.strerror or error}.{cure}"


@contextlib.contextmanager
def blaming(part: object = None, key: str | None = None) -> Iterator[None]:
    """Say where an `InputError` from the block belongs: to a part, such as a file, or to a key."""
    try:
        yield
    except InputError as error:
        if not part and not key:
            raise
        raise InputError(f"{part}: {error}" if part else str(error), key) from error.__cause__


def from_newer_release(what: object) -> str:
    """Return the error message for a file that a newer release wrote."""
    return f"{what} was written by a newer release. Upgrade compressai-runner."


def closest(name: str, valid: Iterable[str]) -> str | None:
    """Return the valid name that `name` is most likely a typo of, or None if none is close."""
    by_lower = {option.lower(): option for option in valid}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a hint for an unknown name: the closest valid one, or else a list of them all."""
    options = list(valid)
    if match := closest(name, options):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(sorted(options))}." if options else "There are none to set."


def describe(error: BaseException) -> str:
    """Describe an exception in one line: its type, its place in the user's code and its text."""
    text, *more = str(error).strip().split("\n")
    if more and text.endswith(":"):
        text += f" {more[0].strip()[:200]}"
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if is_users_file(frame.filename)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    if own and not text and isinstance(error, AssertionError):
        text = own[-1].line or ""
    if isinstance(error, SyntaxError) and error.filename:  # no frame of that file has run
        place, text = f" at {error.filename}:{error.lineno}", error.msg
    return f"{type(error).__name__}{place}" + (f": {text}" if text else "")


def cause_of(error: BaseException) -> str:
    """Return the text of one of our own errors, which says it all, or else `describe` the error."""
    return str(error) if isinstance(error, InputError | RunError) else describe(error)


def is_users_file(name: str) -> bool:
    """Return whether a source file is the user's, and not Python's, ours or an installed one's."""
    ours_or_installed = ("/compressai_runner/", "site-packages", "dist-packages")
    return not name.startswith(("<", *_INSTALLED)) and not any(p in name for p in ours_or_installed)


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))


def needed_a_gpu(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, was raised as torch tried to start CUDA."""
    if error is None:
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__") for frame, _ in frames)
    return "torch.cuda" in modules or needed_a_gpu(error.__cause__ or error.__context__)
