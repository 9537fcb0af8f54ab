"""A Catalyst logger that writes to Aim from a background thread."""

import contextlib
import functools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from compressai_runner.loggers.aim_history import catch_up
from compressai_runner.loggers.aim_run import AimRun, text_of
from compressai_runner.loggers.base import Logger, Place, caption_of, place_of
from compressai_runner.loggers.media import figure_data, histogram
from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.support.secrets import redact_tree
from compressai_runner.training.meters import to_floats
from compressai_runner.training.superlogger import as_image, plain

# How long training waits for Aim, which may be stuck on a lock or a network disk.
PATIENCE_SECONDS = 8
# How long the end of a run waits for an Aim that is slow, but still takes rows.
_CLOSING_SECONDS = 30
# Opening may wait for other runs, and for Aim to be imported.
_OPENING_SECONDS = 120
_MAX_JOBS = 1000

_Job = Callable[[AimRun], None]


class AimLogger(Logger):
    """Logs metrics, images, figures, histograms and artifacts to Aim, for any Catalyst runner.

    It writes from a background thread. If Aim fails, it warns once and training goes on.

    Args:
        repo: The folder that holds `.aim`, or an `aim://` address. The default is the folder above
            the run's, or the working directory if the runner has no run folder.
        experiment: The Aim experiment that the run belongs to.
        name: The run's name in Aim. The default is the name in the run folder's record, if any.
    """

    has_own_time_limit = True

    def __init__(
        self, repo: str | Path | None = None, experiment: str | None = None, name: str | None = None
    ) -> None:
        super().__init__()
        self.repo = repo
        self.experiment = experiment
        self.name = name
        self._run: AimRun | None = None
        self._thread: threading.Thread | None = None
        self._jobs: queue.Queue[_Job] = queue.Queue(_MAX_JOBS)
        self._closing, self._closed = threading.Event(), threading.Event()
        self._hash: str | None = None
        #: The step that the run goes back to, if it did so before Aim was open.
        self._last_step: int | None = None
        self._is_stuck = False
        self._warned = False

    @property
    def logger(self) -> Any:
        """Return the `aim.Run`, or None until something has been logged."""
        return self._run and self._run.run

    def log_hparams(self, hparams: dict[str, Any], runner: Any = None) -> None:
        values = redact_tree(plain(hparams))
        self._send(runner, lambda run: run.hparams(values))

    def log_metrics(self, metrics: dict[str, Any], scope: str, runner: Any) -> None:
        self._open(runner)
        super().log_metrics(metrics, scope, runner)

    def log_row(self, metrics: dict[str, float], per: str, place: Place) -> None:
        """Track one row of metrics. `log_metrics` calls this.

        Args:
            metrics: Scalars by name.
            per: `step` or `epoch`, which becomes part of their context in Aim.
            place: The step, the epoch and the loader.
        """
        values = to_floats(metrics)
        self._send(None, lambda run: run.metrics(values, per, place))

    def log_image(self, tag: str, image: Any, runner: Any, scope: str | None = None) -> None:
        pixels, place, caption = as_image(image), place_of(runner), caption_of(runner)
        self._send(runner, lambda run: run.image(tag, pixels, place, caption))

    def log_figure(self, tag: str, figure: Any, runner: Any, scope: str | None = None) -> None:
        """Track a figure.

        Args:
            tag: Its name.
            figure: A Plotly figure.
            runner: The runner, which gives the step and the loader.
            scope: Catalyst's scope, which is not used.
        """
        data, place = figure_data(figure), place_of(runner)
        self._send(runner, lambda run: run.figure(tag, data, place))

    def log_distribution(
        self, tag: str, values: np.ndarray, runner: Any, scope: str | None = None
    ) -> None:
        """Track a histogram of 64 bins.

        Args:
            tag: Its name.
            values: Finite samples.
            runner: The runner, which gives the step and the loader.
            scope: Catalyst's scope, which is not used.
        """
        counts, place = histogram(values), place_of(runner)
        self._send(runner, lambda run: run.histogram(tag, counts, place))

    def log_artifact(
        self,
        tag: str,
        runner: Any,
        artifact: object = None,
        path_to_artifact: str | None = None,
        scope: str | None = None,
    ) -> None:
        text = text_of(Path(path_to_artifact)) if path_to_artifact else str(artifact)
        place = place_of(runner)
        self._send(runner, lambda run: run.text(tag, text, place))

    def log_status(self, status: dict[str, Any], runner: Any) -> None:
        """Show the run's status as tags and fields, and `train.log` in its Logs tab.

        Args:
            status: The keys `status`, `error`, `rollbacks` and `source_changes` of `run.json`.
            runner: The runner.
        """
        self._send(runner, lambda run: run.status(status))
        self._put(AimRun.log_lines)

    def state_dict(self) -> dict[str, Any]:
        """Give checkpoints what finds this Aim run again if `run.json` is lost.

        Returns:
            The run's `hash`, once it has one.
        """
        return {"hash": self._hash} if self._hash else {}

    def flush_log(self) -> None:
        self._put(AimRun.log_lines)

    def close_log(self) -> None:
        if self._thread is None:
            return
        self._closing.set()
        with contextlib.suppress(queue.Full):  # this only wakes the thread
            self._jobs.put_nowait(lambda run: None)
        if self._is_stuck or not self._wait_for(self._closed, PATIENCE_SECONDS, _CLOSING_SECONDS):
            self._warn_once(TimeoutError("it did not take the last rows in time"))
        self._thread = None

    def join_run(self, runner: Any, state: dict[str, Any]) -> None:
        self._hash = state.get("hash")

    def drop_after(self, step: int) -> None:
        """Forget what was logged at later steps, as a resume or a rollback needs.

        Args:
            step: The last step to keep.
        """
        self._last_step = None if self._thread else step
        self._put(lambda run: run.drop_after(step))

    def _send(self, runner: Any, job: _Job) -> None:
        self._open(runner)
        self._put(job)

    def _put(self, job: _Job) -> None:
        """Queue a job. While Aim is stuck, jobs are dropped, so that training does not wait."""
        if self._run is not None and self._thread is not None:
            try:
                self._jobs.put(job, timeout=0 if self._is_stuck else PATIENCE_SECONDS)
                self._is_stuck = False
            except queue.Full:
                self._is_stuck = True
                self._warn_once(TimeoutError("it takes no more rows"))

    def _open(self, runner: Any) -> None:
        if self._thread is not None:
            return
        folder = getattr(runner, "folder", None)
        repo = str(self.repo or (folder.path.parent if folder else "."))
        record = folder.record if folder else {}
        name, run_hash = self.name or record.get("name"), record.get("aim_hash") or self._hash
        opened, self._closing, self._closed = (threading.Event() for _ in range(3))
        self._run, self._jobs, self._is_stuck = None, queue.Queue(_MAX_JOBS), False
        # Aim's database sessions belong to the thread that opened them, so one thread does it all.
        open_run = functools.partial(
            AimRun, repo, self.experiment, name, folder, run_hash if folder else None
        )
        self._thread = threading.Thread(target=self._work, args=(open_run, opened), daemon=True)
        self._thread.start()
        if not self._wait_for(opened, _OPENING_SECONDS):
            self._warn_once(TimeoutError(f"{repo} did not open"))
        elif self._run is not None and folder is not None:
            self._hash = self._run.run.hash
            names = {"aim_experiment": self.experiment, "aim_name": name}
            folder.note(aim_hash=self._hash, aim_folder=self._run.location, **names)
            self._put(AimRun.mark_predecessors)

    def _wait_for(self, event: threading.Event, silence: float, most: float = math.inf) -> bool:
        """Wait for an event, but give up after `silence` seconds without a write, or `most`."""
        began = changed = time.monotonic()
        progress = None
        while not event.wait(0.1):
            now, before, progress = time.monotonic(), progress, self._run and self._run.progress
            changed = changed if progress == before else now
            if now - changed > silence or now - began > most:
                return False
        return True

    def _work(self, open_run: Callable[[], AimRun], opened: threading.Event) -> None:
        jobs, closing, closed, run = self._jobs, self._closing, self._closed, None
        with self._only_warning():
            self._run = run = open_run()
            catch_up(run, self._last_step)
        self._last_step = None
        opened.set()
        if run:
            while not (closing.is_set() and jobs.empty()):
                with self._only_warning():
                    jobs.get()(run)
            for last_job in (run.log_lines, run.close):
                with self._only_warning():
                    last_job()
        closed.set()

    @contextlib.contextmanager
    def _only_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn_once(error)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"Aim failed ({describe(error)}). The run goes on and its folder has everything; "
                "`compressai-runner rebuild` makes a new Aim repo from the run folders."
            )
