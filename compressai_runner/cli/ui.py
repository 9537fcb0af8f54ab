"""Browse the runs in the Aim UI, on this machine only."""

import argparse
import errno
import os
import shlex
import socket
from pathlib import Path

from compressai_runner.cli._options import add_shared
from compressai_runner.loggers import aim_repo
from compressai_runner.store.runs import find_runs
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

# The UI has no login, and takes requests from any origin.
_HOST = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared(parser, "root")
    parser.add_argument("--port", type=int, default=43800, help="default: 43800")


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.port <= 65535:
        raise InputError(f"there is no port {arguments.port}. Give --port one from 1024 to 65535.")
    root = _repo_for(arguments.root)
    refusal = f"the Aim repo of {root} is being rebuilt. Wait for that to end."
    with _listener(arguments.port) as listener, aim_repo.in_use(root, False, refusal):
        from compressai_runner.loggers.aim_ui import serve

        serve(root, listener)


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        why = "is not free" if error.errno == errno.EADDRINUSE else "may not be used"
        raise InputError(f"port {port} {why}. Choose another with --port.") from None


def _repo_for(given: str) -> Path:
    """Return the folder with the repo that holds a root's, a study's or a server's runs."""
    if aim_repo.is_server(given):
        return aim_repo.folder_behind(given)
    path = typed_path(given)
    if (aim_repo.root_of(path) / ".aim").is_dir():
        return aim_repo.root_of(path)
    if holder := aim_repo.holder_above(path):
        return holder
    if not any(find_runs(path)):
        hint = f" Dry runs are in {dry}." if (dry := path / "dry-runs").is_dir() else ""
        raise InputError(
            f"{path} has no Aim repo, since there are no runs in it yet. Train one first, or name "
            f"the `root` of your runs.{hint}"
        )
    is_part = (path / "run.json").exists() or (path / "study.json").exists()
    above = [parent for parent in path.resolve().parents if (parent / ".aim").is_dir()]
    if above and (path / "run.json").exists():
        return above[0]
    root = os.path.relpath([*above, path.resolve().parent][0]) if is_part else str(path)
    raise InputError(
        f"{path} has no Aim repo, and none above it has its runs. If they were logged elsewhere, "
        f"name that repo. To make one, run: compressai-runner rebuild {shlex.quote(root)}"
    )
