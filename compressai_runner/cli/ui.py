"""Browse the runs in the Aim UI, on this machine only."""

import argparse
import os
import socket
import sys

from compressai_runner.cli._options import add_shared
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

# The UI has no login, and takes requests from any origin.
_HOST = "127.0.0.1"
_AIM = "from aim.cli.cli import cli_entry_point; cli_entry_point()"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root")
    parser.add_argument("--port", type=int, default=43800, help="default: 43800")


def run(arguments: argparse.Namespace) -> None:
    root = typed_path(arguments.root)
    if (root / "run.json").exists():  # one run's folder
        root = next((p for p in root.resolve().parents if (p / ".aim").is_dir()), root)
    if not (root / ".aim").is_dir():
        raise InputError(
            f"{root} has no Aim repo. Name the `root` of your runs; `compressai-runner rebuild` "
            "makes a repo for runs that have none."
        )
    try:
        socket.create_server((_HOST, arguments.port)).close()
    except (OSError, OverflowError):
        raise InputError(
            f"port {arguments.port} is not free. Choose another with --port."
        ) from None
    options = [f"--repo={root}", f"--host={_HOST}", f"--port={arguments.port}", "--workers=1"]
    os.execv(sys.executable, [sys.executable, "-c", _AIM, "up", *options])
