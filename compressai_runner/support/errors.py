"""The two kinds of failure that are reported without a traceback."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator


class InputError(ValueError):
    """Something that the user can mend. `key` is the dotted config key at fault, if any."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.key = key


class RunError(RuntimeError):
    """A run that started and cannot go on."""


@contextlib.contextmanager
def blaming(part: str) -> Iterator[None]:
    """Say which part of a larger whole, such as a stage, some bad input belongs to."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{part}: {error}") from error.__cause__


def from_newer_release(what: object) -> str:
    return f"{what} was written by a newer release. Upgrade compressai-runner."


def closest(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that `name` is most likely a slip for."""
    by_lower = {option.lower(): option for option in valid}
    matches = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """The cure for an unknown name: the nearest valid one, or else all of them."""
    options = list(valid)
    if match := closest(name, options):
        return f"Did you mean '{match}'?"
    return f"Choose from: {', '.join(sorted(options))}." if options else "There are none to set."


def describe(error: BaseException) -> str:
    """One line for an exception in someone else's code: what it was, and where."""
    text = str(error).strip().partition("\n")[0]
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if is_users_file(frame.filename)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}" + (f": {text}" if text else "")


def is_users_file(name: str) -> bool:
    ours_or_installed = ("/compressai_runner/", "site-packages", "dist-packages")
    return name[0] != "<" and not any(part in name for part in ours_or_installed)


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
