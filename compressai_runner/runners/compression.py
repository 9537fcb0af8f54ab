"""CompressionRunner: trains a Task, and scores it on real bitstreams."""

import contextlib
from pathlib import Path
from typing import Any, ClassVar

import torch
from catalyst.core.callback import IBackwardCallback, IOptimizerCallback
from torch import Tensor

from compressai_runner.codecs.video import VideoCodec
from compressai_runner.config import defaults
from compressai_runner.config.components import TASKS
from compressai_runner.curves.result_file import Result, read_result
from compressai_runner.data.loaders import folder_of
from compressai_runner.data.sources import pictures_in
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.images.picture import Picture
from compressai_runner.models.restoring import restored
from compressai_runner.models.updating import make_codable, update_tables
from compressai_runner.runners.base import BaseRunner
from compressai_runner.scoring.complexity import complexity_on, complexity_settings, size_label
from compressai_runner.scoring.evaluator import Evaluator, Row
from compressai_runner.scoring.results import Point, build_result, means, problems
from compressai_runner.scoring.video import frame_of
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_json
from compressai_runner.tasks.image import ImageTask
from compressai_runner.tasks.task import Task
from compressai_runner.training.loop import Loop
from compressai_runner.training.preflight.model_check import examine
from compressai_runner.training.step.built_in import Step

# An inference loader's metrics, and their names in result files.
_INFER_METRICS = {
    "bpp": "bpp",
    "bpp_estimate": "bpp-estimate",
    "psnr": "psnr-rgb",
    "psnr_y": "psnr-y",
    "psnr_yuv": "psnr-yuv",
    "ms_ssim": "ms-ssim-rgb",
    "ms_ssim_db": "ms-ssim-db-rgb",
    "encoding_time": "encoding_time",
    "decoding_time": "decoding_time",
}


class CompressionRunner(BaseRunner):
    """A BaseRunner that trains a Task, and scores it on real bitstreams.

    Without an `optimizer`, it uses the default recipe: SOAP with warm-up and decay.
    """

    _default_callbacks: ClassVar[dict[str, Any]] = defaults.COMPRESSION_CALLBACKS
    _default_clip = 1.0
    task: Task
    #: That of the codec's middle rate point, if it has several.
    evaluator: Evaluator

    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model, engine)
        self._task: Any = "image"
        #: The latest result of each inference loader, as in `eval/<loader>.json`.
        self.results: dict[str, Result] = {}
        #: The current inference batch: each image, and its decoded pixels from `evaluator`.
        self.coded: list[tuple[Picture, Tensor]] = []
        self._warned: set[str] = set()
        self._evaluators: list[Evaluator] = []
        self._rows: list[tuple[int, Row]] = []
        self._largest: Picture | Clip | None = None
        self._complexities: dict[str, list[dict[str, Any]]] = {}
        self._model_faults: list[str] = []

    def train(self, *, task: Any = None, **arguments: Any) -> None:  # type: ignore[override]
        """As `BaseRunner.train`, with a `task`: a config, a factory or a ready Task."""
        self._task = task or self._task
        super().train(**arguments)

    def train_step(self, batch: Any) -> dict[str, Tensor]:
        metrics = self._step(batch)
        self._update_batch_metrics(metrics)
        return metrics

    def valid_step(self, batch: Any) -> dict[str, Tensor]:
        metrics = self.task.loss(batch)
        self._update_batch_metrics(metrics)
        return metrics

    def infer_step(self, batch: Any) -> list[Row]:
        number = (
            self.loader_batch_step - 1
        ) * self.engine.num_processes + self.engine.process_index
        rows = []
        for subject in [batch] if isinstance(batch, Clip) else pictures_in(batch, number):
            self._largest = max(self._largest, subject, key=_area)
            for point, evaluator in enumerate(self._evaluators):
                row, decoded = evaluator.score(subject)
                rows.append(row)
                self._rows.append((point, row))
                if evaluator is self.evaluator:
                    self.coded.append((self._original(subject, row), decoded))
        self.batch_metrics.update(self._metrics_of(rows))
        return rows

    def get_optimizer(self, model: Any) -> Any:
        return defaults.OPTIMIZERS if self._optimizer is None else self._optimizer

    def get_scheduler(self, optimizer: Any) -> Any:
        by_default = self._optimizer is None and self._scheduler is None
        return defaults.SCHEDULERS if by_default else self._scheduler

    def on_loader_start(self, runner: Any) -> None:
        super().on_loader_start(runner)
        self._rows, self._largest = [], None
        if self.is_infer_loader and self._has_codec:
            codec = self.task.codec()
            if isinstance(codec, VideoCodec):
                codec.settings = codec.settings.changed(frames=getattr(self.loader, "frames", None))
            if self.folder:
                codec.origin = {**codec.origin, "source": str(self.folder.path.absolute())}
            self._evaluators = [Evaluator(point) for point in codec.points()]
            self.evaluator = self._evaluators[len(self._evaluators) // 2]

    def on_batch_start(self, runner: Any) -> None:
        super().on_batch_start(runner)
        self.coded = []

    def _setup_components(self) -> None:
        super()._setup_components()
        context = {"model": self.model_module, "models": self.models}
        if callable(self.criterion):
            context["loss"] = self.criterion
        self.task = TASKS.build(self._task, "task", **context)
        if not isinstance(self.task, Task):
            raise InputError(
                f"{type(self.task).__name__} must subclass compressai_runner.Task.", "task"
            )
        self.results, self._complexities, self._warned = {}, {}, set()

    @property
    def _has_built_in_step(self) -> bool:
        own = self.overrides("train_step", CompressionRunner)
        return not own and not self.overrides("handle_batch", Loop)

    def _arithmetic(self) -> contextlib.AbstractContextManager[None]:
        built_in = self._has_built_in_step and self._trains
        resumed = self._start.checkpoint if self._start and self._start.kind != "weights" else {}
        self._step = Step(self, self.task, self._total_batches, built_in, resumed.get("engine"))
        return self._step.running()

    def _step_facts(self) -> dict[str, Any]:
        return {"engine": record} if (record := self._step.record()) else {}

    def _check_built_in_step(self) -> None:
        """Refuse what our own `train_step` would ignore, or do a second time."""
        if self.criterion not in (None, getattr(self.task, "criterion", None)):
            raise InputError("the task has a loss of its own. Give one or the other.", "criterion")
        if self.has_callback(IBackwardCallback, IOptimizerCallback):
            message = "CompressionRunner steps by itself. Remove the backward and optimizer ones."
            raise InputError(message, "callbacks")

    def _check_input(self) -> None:
        if self._has_built_in_step:
            self._check_built_in_step()
        infers = [name for name in self.loaders if name.startswith("infer")]
        if infers and not self._has_codec and not self.overrides("infer_step", CompressionRunner):
            raise InputError(
                "the task has no codec() to score. Add one, or remove it.", f"loaders.{infers[0]}"
            )
        device, models = self.engine.device, self.models.values()
        with torch.no_grad(), rng.preserved(device), restored(models, keep_new=True):
            names = self.task.check(self.loaders)
        # Somebody else's runner or callback may add metrics of its own.
        ours = not any(getattr(each, "adds_metrics", True) for each in self.callbacks.values())
        if ours and type(self) is CompressionRunner:
            self.expected_metrics = {**names, **dict.fromkeys(infers, _INFER_METRICS.keys())}
        super()._check_input()
        self._model_faults = self._examine(infers)

    def _examine(self, infers: list[str]) -> list[str]:
        """Only a run's first start pays for it. All ranks take part: a layer may need them all."""
        if not isinstance(self.task, ImageTask) or not self._trains:
            return []
        if self.engine.from_main(self._logdir and RunFolder(Path(self._logdir)).last.exists()):
            return []
        codes = infers and not self.overrides("infer_step", CompressionRunner)
        coding_loader, fast_layers = infers[0] if codes else None, self.engine.config.fast_layers
        return examine(self.task, self.loaders, self._has_built_in_step, coding_loader, fast_layers)

    def _describe(self) -> None:
        super()._describe()
        for fault in self._model_faults if self.engine.is_main_process else ():
            warn(fault)  # only now, so that train.log keeps it

    @property
    def _has_codec(self) -> bool:
        return type(self.task).codec is not Task.codec

    def _take_evaluation_weights(self) -> None:
        super()._take_evaluation_weights()
        for model in self.models.values():
            make_codable(model)

    def _settle(self) -> None:
        super()._settle()
        for model in self.models.values():
            update_tables(model)  # ready to code
        for name in self.loaders.keys() - self.results.keys():
            if self.folder and self.folder.result(name).exists():
                self.results[name] = read_result(self.folder.result(name))

    def _end_loader(self) -> None:
        ranks = self.engine.from_all_ranks(self._rows) if self.is_infer_loader else []
        if rows := sorted((each for rank in ranks for each in rank), key=lambda r: r[1]["name"]):
            self.loader_metrics.update(self._metrics_of([row for _, row in rows]))
            self._publish(rows)
        super()._end_loader()

    def _original(self, subject: Picture | Clip, row: Row) -> Picture:
        """Of a clip, the last frame that was coded."""
        if isinstance(subject, Picture):
            return subject
        codec = self.evaluator.codec
        assert isinstance(codec, VideoCodec)
        return Picture(subject.name, frame_of(subject, codec.settings, row["frame_count"] - 1))

    def _metrics_of(self, rows: list[Row]) -> dict[str, float]:
        values = means(rows)
        if rows[0]["bytes"] is None:  # an estimate must not go by the real rate's name
            del values["bpp"]
        found = {name: values.get(key) for name, key in _INFER_METRICS.items()}
        return {name: value for name, value in found.items() if value is not None}

    def _complexity(self) -> list[dict[str, Any]]:
        """Of each point. Counting is slow, and training does not change it, so it is kept."""
        if self.loader_key not in self._complexities:
            own: list[dict[str, Any]] = []
            if largest := self._largest:
                counts = (complexity_on(largest, each.codec) for each in self._evaluators)
                own = [complexity_settings(found, size_label(largest)) for found in counts]
            ranks = self.engine.from_all_ranks((_area(largest), own))
            self._complexities[self.loader_key] = max(ranks, key=lambda rank: rank[0])[1]
        return self._complexities[self.loader_key]

    def _publish(self, rows: list[tuple[int, Row]]) -> None:
        name = self.folder.record["name"] if self.folder else type(self.model_module).__name__
        points, complexities = [], self._complexity()
        for number, codec in enumerate(evaluator.codec for evaluator in self._evaluators):
            settings = {"step": self.step, **codec.describe(), **complexities[number]}
            settings |= {"source": codec.origin["source"]} if "source" in codec.origin else {}
            points.append(Point(settings, [row for point, row in rows if point == number]))
        self.results[self.loader_key] = result = build_result(name, points, folder_of(self.loader))
        if self.folder:
            write_json(self.folder.result(self.loader_key), result)
        for problem in (f"{self.loader_key}: {each}" for each in problems(points)):
            if problem not in self._warned and self.engine.is_main_process:
                self._warned.add(problem)
                warn(problem)


def _area(subject: Picture | Clip | None) -> int:
    return subject.width * subject.height if subject else 0
