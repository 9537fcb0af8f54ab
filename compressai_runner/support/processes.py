"""The signals that ask a run to stop, and the ending of a child process with all of its own."""

import contextlib
import os
import signal
import subprocess

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
#: These stop a run only where they would end the process: nohup ignores the first, and job
#: launchers have handlers of their own for the second.
STOP_SIGNALS_UNLESS_HANDLED = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)


def kill_group(process: subprocess.Popen) -> None:
    """Kill a process that was started with `start_new_session`, and wait for it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
