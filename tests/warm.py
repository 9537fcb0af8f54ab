"""A `python` that starts without the ten seconds that importing torch and CompressAI takes.

Inside `warm_starts()`, `sys.executable` is a stand-in: a script that runs this file. It hands its
command, folder, environment and streams to a server (warm_server.py) that has imported those
libraries, and nothing of ours. The server forks a real process for the command. The stand-in
passes signals on to it and ends as it ends, and the Python processes that it starts are warm too.

The caller's child is the stand-in, so these tests stay cold: those of imports, those that pause a
process or look at its family, and one side of a comparison between processes, since warm ones share
the server's hash seed.
"""

import atexit
import contextlib
import fcntl
import functools
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

# The libraries read these as they are imported, so each set of values has a server of its own.
READ_AT_IMPORT = ("ATEN_", "ONEDNN_", "MKL_", "OMP_", "CUDA_", "CXX")
PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


@functools.cache
def warm_python():
    """The stand-in's path. The servers have their sockets beside it, and end with this process."""
    folder = tempfile.mkdtemp(prefix="warm-")
    atexit.register(shutil.rmtree, folder)
    script = Path(folder, "python")
    command = [sys.executable, "-I", "-S", __file__, str(script), str(os.getpid())]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o700)
    return str(script)


@contextlib.contextmanager
def warm_starts():
    """Reaches the processes that the product starts, too."""
    cold, sys.executable = sys.executable, warm_python()
    try:
        yield
    finally:
        sys.executable = cold


def _connect(script, owner):
    """Connects to the server for this environment, and starts it if there is none."""
    values = sorted(pair for pair in os.environ.items() if pair[0].startswith(READ_AT_IMPORT))
    address = f"{script}-{zlib.crc32(str(values).encode()):x}"
    with open(script) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # ranks start together
        if not os.path.exists(address):
            with socket.create_server(address, family=socket.AF_UNIX) as listener:
                _start_server(listener.fileno(), owner)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def _start_server(listener, owner):
    subprocess.Popen(
        [sys.executable, Path(__file__).with_name("warm_server.py"), str(listener), owner],
        pass_fds=[listener],
        start_new_session=True,
        # Pipes, since Python remembers whether it can seek in its standard streams.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def _stand_in(script, owner, *words):
    # A worker of multiprocessing or of torch's compiler gets files besides the three streams.
    if len(os.listdir("/dev/fd")) > 4:  # the fourth is the listing's own
        os.execv(sys.executable, [sys.executable, *words])
    job = {
        "python": script,
        "words": words,
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "leads_group": os.getpgrp() == os.getpid(),
    }
    connection = _connect(script, owner)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(f"{json.dumps(job)}\n".encode())
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: connection.sendall(b"%d\n" % number))
    status = int(connection.makefile().readline())
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    _stand_in(*sys.argv[1:])
