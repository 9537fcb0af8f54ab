"""Turns a request to end the process into a flag that the loop reads between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from compressai_runner.support.processes import STOP_SIGNALS, STOP_SIGNALS_UNLESS_HANDLED


class Signals:
    """Records a signal in `received`, instead of letting it end the process.

    With `impatient`, a second Ctrl-C raises `KeyboardInterrupt` at once. `more` are caught
    besides the usual ones, where they would otherwise end the process.
    """

    def __init__(
        self, impatient: bool = True, more: Iterable[int] = STOP_SIGNALS_UNLESS_HANDLED
    ) -> None:
        self._more = more
        self.received: int | None = None
        self._impatient = impatient
        self._interrupts = 0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catch the signals inside the block, and restore the previous handlers afterwards."""
        if threading.current_thread() is not threading.main_thread():  # only it can have handlers
            yield
            return
        fatal = [n for n in self._more if signal.getsignal(n) == signal.SIG_DFL]
        previous = {number: signal.signal(number, self._note) for number in (*STOP_SIGNALS, *fatal)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler if handler is not None else signal.SIG_DFL)

    def _note(self, number: int, frame: Any) -> None:
        self.received = number
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and self._impatient:
            raise KeyboardInterrupt


def exit_for(number: int) -> BaseException:
    """Return the exception to raise so that the process exits with this signal's usual status."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
