"""Messages for the user, on the terminal and in the run's `train.log`."""

import contextlib
import errno
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from compressai_runner.support.secrets import redact


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            tqdm.write(record.getMessage(), file=sys.stderr)
        elif record.levelno >= logging.INFO and os.environ.get("RANK", "0") == "0":
            tqdm.write(record.getMessage(), file=sys.stdout)
            sys.stdout.flush()  # keeps a cluster job's log file up to date


_log = logging.getLogger("compressai_runner")
_log.addHandler(_Terminal())
_log.setLevel(logging.DEBUG)
_log.propagate = False


def plural(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 image` or `2,000 images`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(names: Sequence[str], most: int = 8) -> str:
    """Join the first few names with commas, and say how many more there are."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def percent(share: float) -> str:
    """Format a fraction as a percentage, with no exponent and two significant digits below 100%."""
    digits = max(0, 1 - math.floor(math.log10(100 * share))) if 0 < share < math.inf else 0
    return f"{100 * share:.{digits}f}".rstrip("0" if digits else "").rstrip(".") + "%"


def _printable(message: str) -> str:
    """Return the message with secrets hidden and surrogates escaped.

    A file name that is not UTF-8 holds surrogates, which a script's stdout would refuse.
    """
    return redact(message).encode(errors="backslashreplace").decode()


def say(message: str) -> None:
    """Print a message to stdout on rank 0, and copy it to `train.log` if one is open."""
    _log.info(_printable(message))


def record(message: str) -> None:
    """Write a message to `train.log` only."""
    _log.debug(_printable(message))


def warn(message: str) -> None:
    """Print a warning to stderr on any rank, and copy it to `train.log` if one is open."""
    _log.warning(_printable(f"warning: {message}"))


@contextlib.contextmanager
def warning_once() -> Iterator[None]:
    """Inside the block, print each warning only the first time."""
    said: set[str] = set()

    def is_new(entry: logging.LogRecord) -> bool:
        is_repeat = entry.levelno >= logging.WARNING and entry.msg in said
        said.add(entry.msg)
        return not is_repeat

    _log.addFilter(is_new)
    try:
        yield
    finally:
        _log.removeFilter(is_new)


class _Forgiving:
    """An output stream that drops what is written once nobody reads it any more."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., Any], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):  # a closed pipe, a hung-up terminal
                raise
            # As Python's manual advises for SIGPIPE, so that the flush at exit does not fail too.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def surviving_closed_output() -> Iterator[None]:
    """Let anybody's `print` go on inside the block, even if stdout or stderr is closed."""
    out: Any = sys.stdout and _Forgiving(sys.stdout)
    err: Any = sys.stderr and _Forgiving(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """Append every message to `path` as well."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        with contextlib.suppress(OSError):  # a full disk has been reported already
            handler.close()
