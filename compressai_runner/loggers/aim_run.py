"""Writes one run into an Aim repo. All calls here are synchronous."""

import atexit
import functools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from compressai_runner.loggers.base import Place
from compressai_runner.support.files import locked, typed_path

MAX_TEXT_BYTES = 4_000_000


class AimRun:
    """Resumes the Aim run `run_hash` if the repo has it, and otherwise starts a new one."""

    def __init__(
        self, repo: str, experiment: str | None, name: str | None, run_hash: str | None
    ) -> None:
        import aim

        self._aim = aim
        if "://" in repo:
            self._open(repo, experiment, run_hash)
        else:
            root = typed_path(repo).resolve()
            root = root.parent if root.name == ".aim" else root
            # With only Aim's own locks, processes that open a new repo at the same time can crash.
            with locked(root / ".aim.lock", wait=True):
                self._create(root)
                # We hold the real lock, so only a killed process can have left this soft lock.
                (root / ".aim" / "locks" / "structured_db_lock").unlink(missing_ok=True)
                self._open(str(root), experiment, run_hash)
        if name:
            self.run.name = name
        if (3, 12) <= sys.version_info < (3, 12, 3):
            _clean_up_without_a_thread()

    def _create(self, root: Path) -> None:
        """Create the repo in a temporary folder and move it in, so a kill cannot leave half."""
        if (root / ".aim").exists():
            return
        with tempfile.TemporaryDirectory(prefix=".aim-partial-", dir=root) as aside:
            self._aim.Repo(aside, init=True).close()
            Path(aside, ".aim").rename(root / ".aim")

    def _open(self, path: str, experiment: str | None, run_hash: str | None) -> None:
        repo = self._aim.Repo(path)
        known = run_hash if run_hash and repo.run_exists(run_hash) else None
        if known:  # kill -9 leaves Aim's lock behind, and the run folder's lock guards the run
            repo._lock_manager.release_locks(known, force=True)
        self.run = self._aim.Run(
            known,
            repo=repo,
            experiment=experiment,
            system_tracking_interval=None,
            capture_terminal_logs=False,
            log_system_params=False,  # it would record passwords
        )

    def hparams(self, hparams: dict[str, Any]) -> None:
        self.run["hparams"] = hparams

    def metrics(self, metrics: dict[str, float], per: str, place: Place) -> None:
        self._track({name: float(value) for name, value in metrics.items()}, None, place, per=per)

    def image(self, tag: str, image: np.ndarray | str, place: Place) -> None:
        self._track(self._aim.Image(image, caption=tag), tag, place, kind="image")

    def figure(self, tag: str, data: dict[str, Any], place: Place) -> None:
        import plotly.graph_objects as go

        self._track(self._aim.Figure(go.Figure(data)), tag, place, kind="figure")

    def histogram(self, tag: str, histogram: dict[str, Any], place: Place) -> None:
        counts = np.array(histogram["counts"], dtype=float)
        distribution = self._aim.Distribution.from_histogram(counts, histogram["range"])
        self._track(distribution, tag, place, kind="histogram")

    def text(self, tag: str, text: str, place: Place) -> None:
        self._track(self._aim.Text(text), tag, place, kind="text")

    def close(self) -> None:
        repo = self.run.repo
        # Left to the garbage collector, the databases would keep this process from resuming.
        databases = list(repo.container_pool.values())
        for resource in (self.run, *databases, repo):
            resource.close()
        if repo.structured_db is not None:  # or a rebuilt repo at this path would get the old file
            repo.structured_db.session_cls.remove()
            repo.structured_db.engine.dispose()

    def _track(self, value: Any, name: str | None, place: Place, **context: str) -> None:
        """Track a value at `place`, with the loader added to its context.

        In Aim, one name and context hold one type of value, so callers add `kind` to the context.
        """
        context = ({"loader": place.loader} if place.loader else {}) | context
        self.run.track(value, name, step=place.step, epoch=place.epoch, context=context)


@functools.cache
def _clean_up_without_a_thread() -> None:
    """Replace Aim's exit handler with one that starts no thread.

    Python 3.12.0 to 3.12.2 print a traceback if a thread is started at exit.
    """
    from aim.ext.cleanup import AutoClean

    atexit.unregister(AutoClean.cleanup)
    atexit.register(AutoClean._cleanup)


def text_of(path: Path) -> str:
    """Return a file's text for Aim to show, or its path and size if it is binary or too large.

    Aim stores no files itself, unless it is given a storage URI.
    """
    size = path.stat().st_size
    content = path.read_bytes() if size <= MAX_TEXT_BYTES else b"\0"
    return f"{path} ({size:,} bytes)" if b"\0" in content else content.decode(errors="replace")
