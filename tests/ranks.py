"""Starts two real processes, joined by gloo on loopback."""

import contextlib
import os
import socket
import sys

from helpers import REPO, run
from warm import warm_starts


def torchrun(*arguments, cold=False):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": interface, "PYTHONPATH": str(REPO / "tests")}
    with contextlib.nullcontext() if cold else warm_starts():
        return run([*launcher, *address, *arguments], env=os.environ | environment, timeout=300)
