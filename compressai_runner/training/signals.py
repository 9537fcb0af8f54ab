"""Turns a request to end the process into a flag that the loop reads between steps."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from compressai_runner.support.processes import STOP_SIGNALS, STOP_SIGNALS_UNLESS_HANDLED

_PROCESS, _PARENT = os.getpid(), os.getppid()


class Interrupted(Exception):
    """Leaves the loop because of a signal, at a point where a checkpoint can be taken."""


class Signals:
    """Records a signal in `received`, instead of letting it end the process.

    With `impatient`, a second Ctrl-C raises `KeyboardInterrupt` at once. `more` are caught
    besides the usual ones, where they would otherwise end the process.
    """

    def __init__(
        self, impatient: bool = True, more: Iterable[int] = STOP_SIGNALS_UNLESS_HANDLED
    ) -> None:
        self._more = more
        self._received: int | None = None
        self._impatient = impatient
        self._interrupts = 0

    @property
    def received(self) -> int | None:
        """The latest signal. For a rank, the death of its torchrun counts as SIGTERM.

        torchrun passes on only TERM, INT, HUP and QUIT. Others end it, and leave its ranks running.
        """
        is_rank = "TORCHELASTIC_RUN_ID" in os.environ and os.getpid() == _PROCESS
        return self._received or (signal.SIGTERM if is_rank and os.getppid() != _PARENT else None)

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
        self._received = number
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and self._impatient:
            raise KeyboardInterrupt


def exit_for(number: int) -> BaseException:
    """Return the exception to raise so that the process exits with this signal's usual status."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
