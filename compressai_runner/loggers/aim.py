"""A Catalyst logger that writes to Aim from a background thread."""

import itertools
import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from compressai_runner.loggers.aim_run import AimRun, text_of
from compressai_runner.loggers.base import Logger, Place, place_of
from compressai_runner.loggers.media import figure_data, histogram
from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.support.secrets import redact_tree
from compressai_runner.training.meters import to_floats
from compressai_runner.training.superlogger import as_image, plain

# How long training waits for Aim, which may be stuck on a lock or a network disk.
PATIENCE_SECONDS = 120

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

    def __init__(
        self, repo: str | Path | None = None, experiment: str | None = None, name: str | None = None
    ) -> None:
        super().__init__()
        self.repo = repo
        self.experiment = experiment
        self.name = name
        self._run: AimRun | None = None
        self._thread: threading.Thread | None = None
        self._jobs: queue.Queue[_Job | None] = queue.Queue(maxsize=1000)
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
        pixels, place = as_image(image), place_of(runner)
        self._send(runner, lambda run: run.image(tag, pixels, place))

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

    def close_log(self) -> None:
        if self._thread is not None:
            self._put(None)
            self._thread.join(PATIENCE_SECONDS)
            self._thread = None

    def _send(self, runner: Any, job: _Job) -> None:
        self._open(runner)
        self._put(job)

    def _put(self, job: _Job | None) -> None:
        if self._run is not None:
            try:
                self._jobs.put(job, timeout=PATIENCE_SECONDS)
            except queue.Full as error:
                self._run = None
                self._warn_once(error)

    def _open(self, runner: Any) -> None:
        if self._thread is not None:
            return
        folder = getattr(runner, "folder", None)
        repo = str(self.repo or (folder.path.parent if folder else "."))
        record = folder.record if folder else {}
        names = (self.experiment, self.name or record.get("name"), record.get("aim_hash"))
        opened = threading.Event()
        self._run = None
        # Aim's database sessions belong to the thread that opened them, so one thread does it all.
        self._thread = threading.Thread(target=self._work, args=(opened, repo, *names), daemon=True)
        self._thread.start()
        if not opened.wait(PATIENCE_SECONDS):
            self._warn_once(TimeoutError(f"{repo} did not open"))
        elif self._run is not None and folder is not None:
            folder.note(
                aim_hash=self._run.run.hash, aim_experiment=self.experiment, aim_name=names[1]
            )

    def _work(self, opened: threading.Event, repo: str, *names: str | None) -> None:
        try:
            self._run = run = AimRun(repo, *names)
        except Exception as error:
            self._warn_once(error)
            return
        finally:
            opened.set()
        for job in itertools.chain(iter(self._jobs.get, None), [AimRun.close]):
            try:
                job(run)
            except Exception as error:
                self._warn_once(error)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"Aim failed ({describe(error)}). The run goes on and its folder has everything; "
                "`compressai-runner rebuild` makes a new Aim repo from the run folders."
            )
