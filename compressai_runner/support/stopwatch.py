"""Adds up the time that is spent in some blocks of code."""

import contextlib
import time
from collections.abc import Iterator


class Stopwatch:
    """Holds the total `seconds` of its `running` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start
