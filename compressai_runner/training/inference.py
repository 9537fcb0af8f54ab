"""Scores an inference loader on real bitstreams, over all ranks, and writes its result file."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from compressai_runner.codecs.codec import Codec
from compressai_runner.config.distortion import weights_of
from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.curves.result.measures import standard_name
from compressai_runner.curves.result.result import Result, Row
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.loaders import folder_of, items_in
from compressai_runner.data.overlap import trained_on
from compressai_runner.media.item import Item
from compressai_runner.media.samples import RGB8
from compressai_runner.scoring.means import means
from compressai_runner.scoring.metrics import CLASSIC, METRICS, is_perceptual
from compressai_runner.scoring.scorer import Scorer, largest
from compressai_runner.support.console import warn
from compressai_runner.tasks.image import ImageTask
from compressai_runner.training.image_sets import logged_name, write_result
from compressai_runner.training.runner_type import Runner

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


def metrics_of(task: Any, loader: Any) -> list[str]:
    """Return an inference loader's metrics: the registered, its own, and those that are trained."""
    names = [*METRICS, *(loader.metrics if isinstance(loader, HeldOut) else ())]
    # A user's task may mean a network of its own by the same name.
    is_built_in = isinstance(task, ImageTask) and is_of_this_package(type(task))
    if is_built_in and task.medium.samples == RGB8:
        names += filter(is_perceptual, weights_of(task.distortion))
    return METRICS.chosen(names)


def logged_names(metrics: Sequence[str]) -> dict[str, str]:
    """Map each score's name in the logs to that in results. A further metric keeps its own."""
    return {name: name for name in metrics if name not in CLASSIC} | _STANDARD_NAMES


class Inference:
    """The part of a CompressionRunner that feeds its inference batches to a Scorer."""

    scorer: Scorer

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: The latest result of each loader.
        self.results: dict[str, Result] = {}
        #: The rate and the PSNR of each picture in `runner.coded`, as text, by its name.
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
        folder, medium = self._runner.folder, getattr(self._runner.loader, "medium", codec.medium)
        if digest := self._runner._session.start.code.digest:
            codec.origin = {**codec.origin, "code": digest}
        if folder:
            codec.origin = {**codec.origin, "source": str(folder.path.absolute())}
            name, loader = self._runner.loader_key, self._runner.loader
            self._runner._log.aliases[name] = logged_name(folder, name, loader)
        frames = medium.options.get("frames") if medium.noun == codec.medium.noun else None
        metrics = metrics_of(getattr(self._runner, "task", None), self._runner.loader)
        self.scorer = Scorer(codec.points(), metrics, self._runner.engine.device, frames=frames)
        self._largest = []

    def score(self, batch: Any) -> list[Row]:
        """Score a batch at every rate point, and leave its pictures in `runner.coded`."""
        runner, engine, rows = self._runner, self._runner.engine, []
        number = (runner.loader_batch_step - 1) * engine.num_processes + engine.process_index
        self.captions = {}
        for item in items_in([batch], number, self.scorer.medium.samples):
            self._largest = [largest([*self._largest, item])]
            scored = self.scorer.add(item)
            rows += [each.row for each in scored]
            runner.coded.append((self.scorer.medium.show(item), scored[self.shown].decoded))
            self.captions[runner.coded[-1][0].name] = _caption(scored[self.shown].row)
        runner.batch_metrics.update(_logged(rows, self.scorer.metrics))
        return rows

    def finish(self) -> dict[str, float]:
        """Join the ranks' rows into the loader's result, and return the means to log."""
        runner, scorer, loader = self._runner, self.scorer, self._runner.loader_key
        by_point = zip(*runner.engine.from_all_ranks(scorer.rows), strict=True)
        scorer.rows = [sorted(itertools.chain(*p), key=lambda row: row["name"]) for p in by_point]
        if not scorer.rows[0]:
            return {}
        for features in (
            runner.engine.from_all_ranks(scorer.sets.features) if scorer.sets.names else ()
        ):
            scorer.sets.features |= features
        facts: dict[str, Any] = {"step": runner.step}
        if seen := self._trained_on():
            facts["trained_on"] = seen
        scorer.settings = [facts | each for each in self._complexity()]
        name = runner.folder.record["name"] if runner.folder else type(runner.model_module).__name__
        self.results[loader] = scorer.result(name, folder_of(runner.loader))
        runner.results[loader] = self.results[loader].as_json()
        if runner.folder:
            write_result(runner.folder, loader, self.results[loader])
        for problem in (f"{loader}: {each}" for each in scorer.problems()):
            if problem not in self._warned and runner.engine.is_main_process:
                self._warned.add(problem)
                warn(problem)
        logged = _logged([row for rows in scorer.rows for row in rows], scorer.metrics)
        for name in scorer.sets.names:
            values = [point.scores[name] for point in self.results[loader].points]
            logged |= {} if None in values else {name: statistics.fmean(values)}
        return logged

    def _trained_on(self) -> list[str]:
        """Name the loader's images that the run has trained on, or the run that it started from."""
        runner, source = self._runner, getattr(self._runner.loader, "source", None)
        if runner.loader_key not in self._overlaps:
            found = {*getattr(runner.loader, "trained_on", ())}
            config = dict(runner.hparams)
            if not runner.step or (runner._trains and "stages" not in config):
                config["loaders"] = config["stages"] = None  # never used, or compared already
            if isinstance(source, FileSource) and runner.folder and runner.folder.config.exists():
                found |= {*trained_on(config, source)}
            self._overlaps[runner.loader_key] = sorted(found)
        return self._overlaps[runner.loader_key]

    def _complexity(self) -> list[dict[str, Any]]:
        """Count each point's cost on the largest item of any rank, once: counting is slow."""
        runner, points = self._runner, range(len(self.scorer.codecs))
        if runner.loader_key not in self._complexities:
            own = [
                (item.width * item.height, [self.scorer.complexity(n, item) for n in points])
                for item in self._largest
            ]
            ranks = itertools.chain(*runner.engine.from_all_ranks(own))
            self._complexities[runner.loader_key] = max(ranks, key=lambda rank: rank[0])[1]
        return self._complexities[runner.loader_key]


def _caption(row: Row) -> str:
    scores = _logged([row], ())
    forms = {"bpp": "{:.3f} bpp", "bpp_estimate": "{:.3f} bpp (estimate)", "psnr": "{:.2f} dB"}
    names = ("bpp" if "bpp" in scores else "bpp_estimate", "psnr")
    return ", ".join(forms[name].format(scores[name]) for name in names if name in scores)


def _logged(rows: list[Row], metrics: Sequence[str]) -> dict[str, float]:
    values = means(rows)
    values = {standard_name(key): value for key, value in values.items()} | values
    if rows[0]["bytes"] is None:  # an estimated rate must not be logged as `bpp`
        del values["bpp"]
    found = {name: values.get(key) for name, key in logged_names(metrics).items()}
    return {name: value for name, value in found.items() if value is not None}
