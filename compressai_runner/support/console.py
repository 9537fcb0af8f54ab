"""Messages for the user, on the terminal and in the run's `train.log`."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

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
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 8) -> str:
    """Join the first few names with commas, and say how many more there are."""
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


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
