"""Ends a child process, and all that it has started."""

import contextlib
import os
import signal
import subprocess


def kill_group(process: subprocess.Popen) -> None:
    """Kill a process that was started with `start_new_session`, and wait for it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
