"""Scores an inference loader on real bitstreams, over all ranks, and writes its result file."""

import itertools
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec
from compressai_runner.curves.result.measures import standard_name
from compressai_runner.curves.result.result import Result, Row
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.loaders import folder_of, items_in
from compressai_runner.data.overlap import trained_on
from compressai_runner.media.item import Item, Picture
from compressai_runner.scoring.means import means
from compressai_runner.scoring.metrics import METRICS
from compressai_runner.scoring.scorer import Scorer, largest
from compressai_runner.support.console import warn
from compressai_runner.tasks.task import Task
from compressai_runner.training.components import Components
from compressai_runner.training.image_sets import logged_name, write_result
from compressai_runner.training.state import RunState
from compressai_runner.training.superlogger import Superlogger

# The names under which a run logs its standard scores, and their names in result files.
_STANDARD_NAMES = {
    "bpp": "bpp",
    "bpp_estimate": "bpp-estimate",
    "psnr": "psnr-rgb",
    "psnr_y": "psnr-y",
    "psnr_yuv": "psnr-yuv",
    "psnr_yuv_611": "psnr-yuv-611",
    "ms_ssim": "ms-ssim-rgb",
    "ms_ssim_db": "ms-ssim-db-rgb",
    "bits_per_sample": "bits-per-sample",
    "max_error": "max-error",
    "spectral_angle": "spectral-angle",
    "encoding_time": "encoding_time",
    "decoding_time": "decoding_time",
}


def metrics_of(task: Task | None, loader: Any) -> list[str]:
    """Return an inference loader's metrics: the registered, its own, and those that are trained."""
    own = loader.metrics if isinstance(loader, HeldOut) else ()
    return METRICS.chosen([*METRICS.chosen(None), *own, *(task.trained_metrics() if task else ())])


def logged_names(metrics: Iterable[str]) -> dict[str, str]:
    """Map each score's name in the logs to that in results. A further metric keeps its own."""
    further = [name for name in metrics if name not in ("psnr-rgb", "ms-ssim-rgb")]
    return {name: name for name in further} | _STANDARD_NAMES


class Inference:
    """Feeds a run's inference batches to a Scorer. `hparams` are the run's settings."""

    scorer: Scorer

    def __init__(
        self, state: RunState, components: Components, log: Superlogger, hparams: Mapping[str, Any]
    ) -> None:
        self._state, self._components, self._log, self._hparams = state, components, log, hparams
        #: Each picture of the current batch, with its decoded pixels at the middle rate point.
        self.coded: list[tuple[Picture, Tensor]] = []
        #: The latest result of each loader.
        self.results: dict[str, Result] = {}
        #: The rate and the PSNR of each picture in `coded`, as text, by its name.
        self.captions: dict[str, str] = {}
        self._largest: list[Item] = []
        self._complexities: dict[str, list[dict[str, Any]]] = {}
        self._overlaps: dict[str, list[str]] = {}
        self._warned: set[str] = set()

    @property
    def shown(self) -> int:
        """The number of the rate point that pictures show: the middle one."""
        return len(self.scorer.codecs) // 2

    def start(self, codec: Codec) -> None:
        """Begin scoring a loader with this codec, which holds the current weights."""
        name, loader, folder = self._state.loader_key, self._state.loader, self._state.folder
        medium = getattr(loader, "medium", codec.medium)
        if digest := self._state.code_digest:
            codec.origin = {**codec.origin, "code": digest}
        if folder:
            codec.origin = {**codec.origin, "source": str(folder.path.absolute())}
            self._log.aliases[name] = logged_name(folder, name, loader)
        frames = medium.options.get("frames") if medium.noun == codec.medium.noun else None
        metrics = metrics_of(self._components.task, loader)
        self.scorer = Scorer(codec.points(), metrics, self._components.engine.device, frames=frames)
        self._largest = []

    def score(self, batch: Any) -> list[Row]:
        """Score a batch at every rate point, and leave its pictures in `coded`."""
        state, engine, rows = self._state, self._components.engine, []
        number = (state.loader_batch_step - 1) * engine.num_processes + engine.process_index
        self.captions = {}
        for item in items_in([batch], number, self.scorer.medium.samples):
            self._largest = [largest([*self._largest, item])]
            scored = self.scorer.add(item)
            rows += [each.row for each in scored]
            self.coded.append((self.scorer.medium.show(item), scored[self.shown].decoded))
            self.captions[self.coded[-1][0].name] = _caption(scored[self.shown].row)
        state.batch_metrics.update(_logged(rows, self.scorer.metrics))
        return rows

    def finish(self) -> dict[str, float]:
        """Join the ranks' rows into the loader's result, and return the means to log."""
        state, engine = self._state, self._components.engine
        scorer, loader = self.scorer, state.loader_key
        by_point = zip(*engine.from_all_ranks(scorer.rows), strict=True)
        scorer.rows = [sorted(itertools.chain(*p), key=lambda row: row["name"]) for p in by_point]
        if not scorer.rows[0]:
            return {}
        if scorer.sets.names:
            for features in engine.from_all_ranks(scorer.sets.features):
                scorer.sets.features |= features
        facts: dict[str, Any] = {"step": state.step}
        if seen := self._trained_on():
            facts["trained_on"] = seen
        scorer.settings = [facts | each for each in self._complexity()]
        model = self._components.main_model
        name = state.folder.record["name"] if state.folder else type(model).__name__
        self.results[loader] = scorer.result(name, folder_of(state.loader))
        if state.folder:
            write_result(state.folder, loader, self.results[loader])
        for problem in (f"{loader}: {each}" for each in scorer.problems()):
            if problem not in self._warned and engine.is_main_process:
                self._warned.add(problem)
                warn(problem)
        logged = _logged([row for rows in scorer.rows for row in rows], scorer.metrics)
        for name in scorer.sets.names:
            values = [point.scores[name] for point in self.results[loader].points]
            if None not in values:
                logged[name] = statistics.fmean(values)
        return logged

    def _trained_on(self) -> list[str]:
        """Name the loader's images that the run has trained on, or the run that it started from."""
        state, source = self._state, getattr(self._state.loader, "source", None)
        if state.loader_key not in self._overlaps:
            found = {*getattr(state.loader, "trained_on", ())}
            config = dict(self._hparams)
            if not state.step or (self._components.trains and "stages" not in config):
                config["loaders"] = config["stages"] = None  # never used, or compared already
            if isinstance(source, FileSource) and state.folder and state.folder.config.exists():
                found |= {*trained_on(config, source)}
            self._overlaps[state.loader_key] = sorted(found)
        return self._overlaps[state.loader_key]

    def _complexity(self) -> list[dict[str, Any]]:
        """Count each point's cost on the largest item of any rank, once: counting is slow."""
        state, points = self._state, range(len(self.scorer.codecs))
        if state.loader_key not in self._complexities:
            own = [
                (item.width * item.height, [self.scorer.complexity(n, item) for n in points])
                for item in self._largest
            ]
            ranks = itertools.chain(*self._components.engine.from_all_ranks(own))
            self._complexities[state.loader_key] = max(ranks, key=lambda rank: rank[0])[1]
        return self._complexities[state.loader_key]


def _caption(row: Row) -> str:
    scores = _logged([row], ())
    forms = {"bpp": "{:.3f} bpp", "bpp_estimate": "{:.3f} bpp (estimate)", "psnr": "{:.2f} dB"}
    names = ("bpp" if "bpp" in scores else "bpp_estimate", "psnr")
    return ", ".join(forms[name].format(scores[name]) for name in names if name in scores)


def _logged(rows: list[Row], metrics: Iterable[str]) -> dict[str, float]:
    values = means(rows)
    values = {standard_name(key): value for key, value in values.items()} | values
    if rows[0]["bytes"] is None:  # an estimated rate must not be logged as `bpp`
        del values["bpp"]
    found = {name: values.get(key) for name, key in logged_names(metrics).items()}
    return {name: value for name, value in found.items() if value is not None}
