"""Serves Aim's UI from this process, so that whatever ends the process ends the server too.

It takes the place of `aim up`, which serves from a child process. It also indexes the runs itself:
`aim up` deletes a live run from the index before it writes it again, so the run's page gets 404s.
"""

import contextlib
import os
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import aim
import uvicorn
from aim.cli.utils import build_db_upgrade_command
from aim.sdk.index_manager import RepoIndexManager
from aim.sdk.run_status_manager import RunStatusManager
from aim.storage.encoding import encode_path  # type: ignore[attr-defined]
from aim.web.configs import AIM_ENV_MODE_KEY, AIM_UI_MOUNTED_REPO_PATH

from compressai_runner.loggers.aim_exit import limit_exit_handler
from compressai_runner.loggers.aim_repo import chunks_of, record_at
from compressai_runner.loggers.aim_status import STATUS_COLOURS, set_tags
from compressai_runner.support.console import say
from compressai_runner.support.errors import RunError, describe

_PAUSE_SECONDS = 1


def serve(root: Path, listener: socket.socket) -> None:
    """Serve the repo in `root` on a listening socket, until a signal comes."""
    limit_exit_handler()
    os.environ |= {AIM_ENV_MODE_KEY: "prod", AIM_UI_MOUNTED_REPO_PATH: str(root / ".aim")}
    try:
        upkeep = Upkeep(root)
        subprocess.run(build_db_upgrade_command(), check=True)  # for dashboards and reports
    except Exception as error:
        cure = "`compressai-runner rebuild` makes a new one from the run folders."
        raise RunError(
            f"the Aim repo in {root} cannot be opened ({describe(error)}). {cure}"
        ) from None
    upkeep.index()
    threading.Thread(target=upkeep.keep_up, daemon=True).start()
    host, port = listener.getsockname()
    say(f"The runs in {root} are at http://{host}:{port}. Press Ctrl-C to end.")
    config = uvicorn.Config("aim.web.run:app", log_level="error", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


class Upkeep(RunStatusManager):
    """Keeps a repo's index up to date, and marks the runs whose heartbeat has stopped."""

    repo: Any

    def __init__(self, root: Path) -> None:
        super().__init__(aim.Repo(str(root)))
        self._root = root
        self._checksum = RepoIndexManager(self.repo)._get_run_checksum  # noqa: SLF001 (Aim has no public way)
        self._indexed: dict[str, str] = {}
        #: The runs without an end. One whose last write failed is not among Aim's active ones.
        self._unended: set[str] = set()
        with contextlib.suppress(Exception):  # then every run is indexed again
            index = self.repo.request_tree("meta", read_only=True)
            self._indexed = {
                run_hash: checksum
                for run_hash, checksum in index["index_cache"].items()
                if index.get(("meta", "chunks", run_hash, "end_time"))
            }

    def keep_up(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            with contextlib.suppress(OSError):  # a run has closed or was deleted at this moment
                self.check_and_terminate_stalled_runs()
                self.index()

    def index(self) -> None:
        """Index the runs that have changed. One that cannot be read now is tried next time."""
        for run_hash in os.listdir(chunks_of(self._root)):
            if (checksum := self._checksum(run_hash)) != self._indexed.get(run_hash):
                with contextlib.suppress(Exception):
                    self._index_run(run_hash, checksum)

    def _index_run(self, run_hash: str, checksum: str) -> None:
        """Replace a run's entries in one write, so that no reader finds it missing."""
        source = self.repo.request_container(
            "meta", run_hash, read_only=True, skip_read_optimization=True
        )
        # This raises while the run is still being made.
        ended = source.tree()["meta", "chunks", run_hash, "end_time"]
        self._unended = self._unended - {run_hash} if ended else self._unended | {run_hash}
        index = self.repo._get_index_container("meta", timeout=0)  # noqa: SLF001 (Aim has no public way)
        with contextlib.closing(index):
            batch, prefix = index.batch(), encode_path(("meta", "chunks", run_hash))
            index.delete_range(prefix, prefix + b"\xff", store_batch=batch)
            for key, value in source.items():
                index.set(key, value, store_batch=batch)
            index.commit(batch)
            index.tree()["index_cache", run_hash] = self._indexed[run_hash] = checksum

    def _runs_with_progress(self) -> set[str]:
        present = set(os.listdir(chunks_of(self._root)))
        return present & {*super()._runs_with_progress(), *self._unended}

    def _mark_run_as_terminated(self, run_hash: str) -> None:
        """End a silent run, and take back its `running`. Aim alone would call it finished."""
        with contextlib.suppress(Exception):  # a process that is only paused still holds the run
            database = self.repo.request_container("meta", run_hash, read_only=False)
            with contextlib.closing(database):
                self._end(run_hash, database.tree().subtree(("meta", "chunks", run_hash)))

    def _end(self, run_hash: str, tree: Any) -> None:
        if tree.get("end_time") is None:
            beats = self.heartbeat_dir.glob(f"{run_hash}-*")
            tree["end_time"] = max((beat.stat().st_mtime for beat in beats), default=time.time())
        if tree.get(("attrs", "status")) == "running":
            # Its folder may know better, if only Aim could not be written to.
            record = record_at(self._root / tree.get(("attrs", "folder"), ""))
            known = record.get("status") if record.get("aim_hash") == run_hash else None
            tree["attrs", "status"] = status = known if known not in (None, "running") else "killed"
            tree["attrs", "error"] = record.get("error") if status == known else None
            set_tags(self.repo.structured_db.find_run(run_hash), [status], STATUS_COLOURS)
            self.repo.structured_db.session_cls.remove()  # the next one must read the tags afresh
