"""Writes one run into an Aim repo. All calls here are synchronous."""

import contextlib
import html
import itertools
import math
import os
import tempfile
import time
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np

from compressai_runner.loggers import aim_status
from compressai_runner.loggers.aim_exit import limit_exit_handler
from compressai_runner.loggers.aim_repo import (
    create,
    disconnect,
    is_server,
    record_at,
    root_of,
    valid_hash,
)
from compressai_runner.loggers.aim_rewind import drop_after
from compressai_runner.loggers.base import Place
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.files import locked

MAX_TEXT_BYTES = 4_000_000
# How long a server may go on saying that it lacks a run.
_SERVERS_CACHE_SECONDS = 0.6
# The runs table orders its columns by their context's hash, and this one's is very low.
_HEADLINE = {"per": "headline"}
# Beside a run's parameters, where the UI does not show it: our part of the run's description.
_OUR_LINES = "runner_description"


class AimRun:
    """The Aim run of a run folder, or of a runner that has none.

    A folder keeps the run with its hash, which is made if the repo lacks it. But if the folder that
    last wrote to that run is still there, this one is a copy, and gets a run of its own.

    Args:
        repo: A folder, or the address of a server.
        experiment: The experiment that it belongs to.
        name: The name that Aim shows.
        folder: The run's folder, whose record has been read.
        run_hash: The hash that the folder knows its run by.
    """

    def __init__(
        self,
        repo: str,
        experiment: str | None,
        name: str | None,
        folder: RunFolder | None = None,
        run_hash: str | None = None,
    ) -> None:
        import aim

        limit_exit_handler()
        self._aim: Any = aim
        self.folder = folder
        self._root = None if is_server(repo) else root_of(repo)
        #: The folder's path, from the repo's if that is on this machine, so that both can move.
        self.location = folder and _location(folder.path, self._root)
        #: Whether the repo did not have this run.
        self.is_new = True
        self._writes = 0
        if self._root is None:
            self._open(repo, experiment, valid_hash(run_hash))
        else:
            # With only Aim's own locks, processes that open a new repo at the same time can crash.
            with locked(self._root / ".aim.lock", wait=True):
                self._create(self._root)
                # We hold the real lock, so only a killed process can have left this soft lock.
                (self._root / ".aim" / "locks" / "structured_db_lock").unlink(missing_ok=True)
                self._open(str(self._root), experiment, valid_hash(run_hash))
        if name and (self.is_new or self._has_our_name()):
            self.run.name = name
        if folder:
            self.run["folder"] = self.location
            aim_status.set_tags(self.run.props, [], [aim_status.REPLACED])

    def _has_our_name(self) -> bool:
        """Return whether the run's name is one that we or Aim gave it, and not its owner."""
        record = self.folder.record if self.folder else {}
        ours = record.get("aim_name") or record.get("name"), f"Run: {self.run.hash}"
        return self.run.name in ours or aim_status.REPLACED in self.run.props.tags

    def _create(self, root: Path) -> None:
        """Create the repo in a temporary folder and move it in, so a kill cannot leave half."""
        if (root / ".aim").exists():
            return
        with tempfile.TemporaryDirectory(prefix=".aim-partial-", dir=root) as aside:
            create(Path(aside))
            Path(aside, ".aim").rename(root / ".aim")

    def _open(self, path: str, experiment: str | None, run_hash: str | None) -> None:
        from aim.sdk.utils import generate_run_hash

        self._repo = repo = self._aim.Repo(path)
        known_runs = repo._all_run_hashes  # noqa: SLF001 (Aim has no public way)
        known_runs.cache_clear()  # which is shared by all repos of this path
        if run_hash is None or self._is_copy(run_hash):
            run_hash = generate_run_hash()
        self.is_new = not repo.run_exists(run_hash)
        if self.is_new:  # Aim takes a hash or a date from us only if it finds the run there already
            _tree = repo.request_tree("meta", run_hash, read_only=False)
            repo.request_props(run_hash, read_only=False, created_at=self._created())
            time.sleep(0 if self._root else _SERVERS_CACHE_SECONDS)
            known_runs.cache_clear()
        elif self._root:  # kill -9 leaves Aim's lock behind, and the folder's lock guards the run
            repo._lock_manager.release_locks(run_hash, force=True)  # noqa: SLF001 (Aim has no public way)
        record = self.folder.record if self.folder else {}
        if not self.is_new and record.get("aim_experiment") == experiment:
            experiment = None  # its owner may have moved it to another
        self.run = self._aim.Run(
            run_hash,
            repo=repo,
            experiment=experiment,
            force_resume=not self._root and not self.is_new,
            system_tracking_interval=None,
            capture_terminal_logs=False,
            log_system_params=False,  # it would record passwords
        )

    def _created(self) -> datetime | None:
        """Return when a folder with a history was made, in UTC without a zone as Aim keeps it."""
        if not (self.folder and self.folder.record.get("created")):
            return None
        if not self.folder.has_results and self.folder.record.get("status") == "running":
            return None  # now is more exact, and keeps the order of runs that start together
        created = datetime.fromisoformat(self.folder.record["created"])
        return created.astimezone(timezone.utc).replace(tzinfo=None) if self._root else created

    def _is_copy(self, run_hash: str) -> bool:
        if self.folder is None:
            return False
        record = self.folder.record
        # A run from before folders were recorded lies where its name says.
        former = self._location_of(run_hash) or record.get("aim_folder") or record.get("aim_name")
        path = (self._root or self.folder.path.parent) / str(former or record.get("name"))
        return record_at(path).get("aim_hash") == run_hash and not path.samefile(self.folder.path)

    def _location_of(self, run_hash: str) -> str | None:
        """Return the folder that last wrote to a run, if the repo knows it."""
        with contextlib.suppress(Exception):  # another process may be writing to it
            if self._repo.run_exists(run_hash):
                tree = self._repo.request_tree(
                    "meta", run_hash, read_only=True, skip_read_optimization=True
                )
                return tree["meta", "chunks", run_hash, "attrs", "folder"]
        return None

    def mark_predecessors(self) -> None:
        """Tag and rename the runs of this name whose folder lay where this one's is now."""
        repo, name = self._repo, self.run.name
        if self._root:
            others = {run.hash: run for run in repo.structured_db.search_runs(name)}
        else:
            others = {}
            for run_hash in repo.list_all_runs():
                with contextlib.suppress(Exception):  # it is just being made or deleted
                    others[run_hash] = repo.request_props(run_hash, read_only=True)
        for run_hash, props in others.items():
            if run_hash == self.run.hash or props.name != name:
                continue
            # A run from before folders were recorded lay where its name says.
            if (self._location_of(run_hash) or name) == self.location:
                started = datetime.fromtimestamp(props.creation_time).astimezone()
                props.name = f"{name} (of {started:%Y-%m-%d %H:%M})"
                aim_status.set_tags(props, [aim_status.REPLACED])

    @property
    def last_step(self) -> int:
        """The latest step of any metric, or -1."""
        sequences = self.run._tracker.sequence_infos.values()  # noqa: SLF001 (Aim has no public way)
        return max((s.count or 0 for s in sequences if s.step_view is not None), default=0) - 1

    @property
    def progress(self) -> tuple[int, int]:
        """Counts that change for as long as writes succeed. Any thread may read them."""
        waiting = 0 if self._root else self._repo._client.get_queue()._queue.unfinished_tasks  # noqa: SLF001 (Aim has no public way)
        return self._writes, waiting

    def hparams(self, hparams: dict[str, Any]) -> None:
        self.run["hparams"] = hparams
        # The newest run decides the order of the table's columns, so it needs them from its start.
        if not isinstance(loaders := hparams.get("loaders"), dict):
            return
        for loader, settings in loaders.items():
            for name in (f"{loader}.bpp", f"{loader}.psnr"):
                if loader.startswith("infer") and settings and not self._sequence(name, _HEADLINE):
                    self._track(math.nan, name, Place(0, 0, None), **_HEADLINE)

    def status(self, status: Mapping[str, Any]) -> None:
        fields = aim_status.fields_of(status)
        self._describe(aim_status.description_of(status), is_summary="description" in status)
        aim_status.show_tags(self.run.props, fields)
        for key, value in fields.items():
            self.run[key] = value

    def _describe(self, ours: str, is_summary: bool) -> None:
        """Put our lines into the description in place of our earlier ones, after its owner's."""
        if self._root:  # the UI's process may have changed it since it was read
            self._repo.structured_db.get_session().expire_all()
        tree, text = self.run.meta_run_tree, self.run.description or ""
        if (before := tree.get(_OUR_LINES)) is None:  # earlier releases did not note them
            fields = {key: self.run.get(key) for key in aim_status.fields_of({})}
            before = text if is_summary else aim_status.description_of(fields)
        if ours != before:
            for line in before.splitlines():
                text = text.replace(line, "")
            self.run.description = f"{text.strip()}\n{ours}".strip()
        tree[_OUR_LINES] = ours

    def log_lines(self) -> None:
        """Add the lines of `train.log` that the run's Logs tab does not have yet."""
        from aim.ext.resource.log import LogLine

        if self.folder and (path := self.folder.path / "train.log").exists():
            known = self._sequence("logs", {})
            with path.open("rb") as file:
                for number, line in itertools.islice(enumerate(file), known and known.count, None):
                    # That tab takes each line as HTML.
                    text = html.escape(line.decode(errors="replace").rstrip(), quote=False)
                    self.run.track(LogLine(text), "logs", number)
                    self._writes += 1

    def metrics(self, metrics: dict[str, float], per: str, place: Place) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        self._track(values, None, place, per=per)
        if per == "epoch" and (place.loader or "").startswith(("valid", "infer")):
            names = ("bpp" if "bpp" in values else "bpp_estimate", "psnr")
            headlines = {f"{place.loader}.{name}": values[name] for name in names if name in values}
            self._track(headlines, None, Place(place.step, place.epoch, None), **_HEADLINE)

    def image(self, tag: str, image: np.ndarray | str, place: Place, caption: str) -> None:
        # The UI cuts a long caption's end. So the tag goes last, without what the caption has said.
        name = tag.removesuffix(f"/{caption.partition(',')[0]}")
        caption = f"{caption}, {name}" if caption else tag
        self._track(self._aim.Image(image, caption=caption), tag, place, kind="image")

    def figure(self, tag: str, data: dict[str, Any], place: Place) -> None:
        import plotly.graph_objects as go

        self._track(self._aim.Figure(go.Figure(data)), tag, place, kind="figure")

    def histogram(self, tag: str, histogram: dict[str, Any], place: Place) -> None:
        counts = np.array(histogram["counts"], dtype=float)
        distribution = self._aim.Distribution.from_histogram(counts, histogram["range"])
        self._track(distribution, tag, place, kind="histogram")

    def text(self, tag: str, text: str, place: Place) -> None:
        self._track(self._aim.Text(text), tag, place, kind="text")

    def drop_after(self, step: int) -> None:
        drop_after(self.run, step)

    def close(self, ended: datetime | None = None) -> None:
        """Close the run and its repo. The run is said to have ended now, or at `ended`."""
        repo, tree = self._repo, self.run.meta_run_tree
        # Left to the garbage collector, the databases would keep this process from resuming.
        with contextlib.ExitStack() as closing:
            if self._root:
                # Without these two, a rebuilt repo at this path would get the old file.
                closing.callback(repo.structured_db.engine.dispose)
                closing.callback(repo.structured_db.session_cls.remove)
                closing.callback(repo.close)
                for database in list(repo.container_pool.values()):
                    closing.callback(database.close)
            else:
                closing.callback(disconnect, repo)
            self.run.close()
            if ended:
                tree["end_time"] = ended.timestamp()

    def _sequence(self, name: str, context: Any) -> Any:
        """Return what Aim's tracker knows of a sequence, or None if the run lacks it."""
        from aim.storage.context import Context

        return self.run._tracker.sequence_infos.get((Context(context).idx, name))  # noqa: SLF001 (Aim has no public way)

    def _track(self, value: Any, name: str | None, place: Place, **context: str) -> None:
        """Track a value at `place`, with the loader added to its context.

        In Aim, one name and context hold one type of value, so callers add `kind` to the context.
        """
        if place.loader:
            context = {"loader": place.loader} | context
        for each in value if name is None else [name]:
            if (known := self._sequence(each, context)) and known.count == place.step + 1:
                known.count -= 1  # or the runs table would keep the value that this one replaces
        self.run.track(value, name, step=place.step, epoch=place.epoch, context=context)
        self._writes += 1


def _location(folder: Path, root: Path | None) -> str:
    path = os.path.relpath(folder.resolve(), root) if root else str(folder.resolve())
    return path.encode(errors="backslashreplace").decode()


def text_of(path: Path) -> str:
    """Return a file's text for Aim to show, or its path and size if it is binary or too large.

    Aim stores no files itself, unless it is given a storage URI.
    """
    size = path.stat().st_size
    content = path.read_bytes() if size <= MAX_TEXT_BYTES else b"\0"
    return f"{path} ({size:,} bytes)" if b"\0" in content else content.decode(errors="replace")
