"""Interrupts a call that waits for too long, without moving it to another thread."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class OutOfTime(BaseException):
    """Ends a block that took too long. A library's `except Exception` does not retry after it."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `OutOfTime` inside the block after this long, and again each second until it ends.

    Only the main thread can be interrupted, so in others there is no limit. The process's own alarm
    clock is left alone, since the user's program may have set it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended, main = threading.Event(), threading.get_ident()

    def interrupt(*_: Any) -> None:
        if not ended.is_set():
            raise OutOfTime

    def watch(wait: float) -> None:
        while not ended.wait(wait):
            signal.pthread_kill(main, signal.SIGURG)  # which does nothing unless it is handled
            wait = 1

    before = signal.signal(signal.SIGURG, interrupt)
    try:
        with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
            threading.Thread(target=watch, args=(seconds,), daemon=True).start()
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)
