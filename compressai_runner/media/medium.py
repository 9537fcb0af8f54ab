"""What images and clips have in common."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from compressai_runner.support.errors import InputError


def tally(conversions: Iterable[tuple[str, ...]], noun: str) -> list[str]:
    """One line for each kind of conversion in a set."""
    counts = Counter(change for changes in conversions for change in changes)
    return [f"{count:,} of the {noun}: {change}" for change, count in counts.items()]


@contextlib.contextmanager
def for_scoring() -> Iterator[None]:
    """A mean over fewer images would be another number, so none of these is skipped."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}. Mend or remove it: every image must be scored.") from None
