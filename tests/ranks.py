"""Starts two real processes, joined by gloo on loopback."""

import contextlib
import os
import socket
import subprocess
import sys

from helpers import REPO, run
from warm import warm_python


def _launch(start, arguments, cold, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    python = sys.executable if cold else warm_python()
    launcher = [python, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": interface, "PYTHONPATH": f"{REPO}:{REPO / 'tests'}"}
    return start([*launcher, *address, *arguments], env=os.environ | environment, **options)


def torchrun(*arguments, cold=False):
    return _launch(run, arguments, cold, timeout=300)


@contextlib.contextmanager
def running_torchrun(*arguments, cold=False):
    with _launch(subprocess.Popen, arguments, cold) as process:
        try:
            yield process
        finally:
            process.terminate()
