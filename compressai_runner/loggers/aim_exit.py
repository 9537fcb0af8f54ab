"""Replaces Aim's exit handler, which sleeps for ever if closing any database fails or hangs."""

import atexit
import contextlib
import functools
import threading

_SECONDS = 3


@functools.cache
def limit_exit_handler() -> None:
    """Let Aim close what is still open at exit, for a few seconds at most."""
    from aim.ext.cleanup import AutoClean

    exiting = threading.Event()

    def close_all() -> None:
        exiting.wait()
        entries = sorted(vars(AutoClean)["_finalizers"].values(), key=lambda entry: entry[0])
        for _, close in reversed(entries):  # by falling priority, as in Aim
            with contextlib.suppress(Exception):
                close()

    def on_exit() -> None:
        exiting.set()
        thread.join(_SECONDS)

    # It starts now, because Python 3.12.0 to 3.12.2 start no thread at exit.
    thread = threading.Thread(target=close_all, daemon=True)
    thread.start()
    AutoClean._registered_with_atexit = True  # noqa: SLF001 (Aim has no public way)
    atexit.unregister(AutoClean.cleanup)
    atexit.register(on_exit)
