"""BaseRunner: the loop, with its components, callbacks and loggers put in place."""

import math
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from catalyst import dl
from catalyst.core.callback import ISchedulerCallback

from compressai_runner.callbacks.base import Callback
from compressai_runner.callbacks.best import KeepBest
from compressai_runner.callbacks.early_stop import EarlyStop
from compressai_runner.callbacks.schedule import Schedule
from compressai_runner.config import components, defaults
from compressai_runner.config.loading import DRY_RUN_STEPS, dry_run_name, dry_run_requested
from compressai_runner.config.schema import Settings, loader_kind, validate
from compressai_runner.data.streams.stream import Stream
from compressai_runner.runners import slots, supervised
from compressai_runner.support import rng
from compressai_runner.support.console import record, say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.training.batches import to_device
from compressai_runner.training.context import by_name
from compressai_runner.training.engine import Engine, build_engine
from compressai_runner.training.loop import Loop
from compressai_runner.training.monitor import default_metric
from compressai_runner.training.resumable_loader import FewBatches, length
from compressai_runner.training.session import Session
from compressai_runner.training.updater import Updater


class BaseRunner(Session):
    """A `catalyst.dl.Runner` with meters, provenance, hooks, exact resume and the superlogger.

    Override `train_step`, `valid_step` and `infer_step`, or Catalyst's `handle_batch`.
    """

    _default_callbacks: ClassVar[dict[str, Any]] = defaults.CALLBACKS
    _default_clip = 0.0

    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model, engine)
        # What `train` sets, for subclasses that override the `get_*` methods and call `run`.
        self._engine, self._model = engine, model
        self._loaders = self._loggers = self._callbacks = None
        self._criterion = self._optimizer = self._scheduler = None
        self._added_loaders: dict[str, Any] = {}
        self._clip: float | None = None
        self._dry_run: bool | None = None

    def train(
        self,
        *,
        loaders: Mapping[str, Any] | None = None,
        clip: float | None = None,
        dry_run: bool | None = None,
        **arguments: Any,
    ) -> None:
        """Takes Catalyst's arguments, and the config keys `steps`, `steps_per_epoch`, `accumulate`,
        `phase`, `freeze`, `init_from`, `load_from`, `log_every` and `checkpoint_minutes`.
        """
        own = {key: arguments.pop(key) for key in Settings.model_fields if key in arguments}
        self.settings = validate(Settings, {k: v for k, v in own.items() if v is not None})
        self._clip, self._dry_run = clip, dry_run
        engine = arguments.pop("engine", None) or self.engine
        engine = build_engine(engine, arguments.pop("cpu", False), arguments.pop("fp16", False))
        if arguments.pop("ddp", False) and engine.num_processes == 1:
            raise InputError("start the script by torchrun instead.", "ddp")
        super().train(loaders=loaders or {}, engine=engine, **arguments)

    def add_loader(self, name: str, loader: Any) -> None:
        """Add a loader, or its settings, to later runs and to the next epochs of this one."""
        loader_kind(name)
        self._added_loaders[name] = loader
        if self._in_loop:
            added = slots.build_loaders({name: loader}, "all")
            self.loaders = slots.in_running_order({**self.loaders, **added})

    def train_step(self, batch: Any) -> Any:
        """Compute a loss, report it by `_update_batch_metrics`, and pass it to `update`."""
        return supervised.forward(self, batch)

    def valid_step(self, batch: Any) -> Any:
        return supervised.forward(self, batch)

    def infer_step(self, batch: Any) -> Any:
        return supervised.forward(self, batch)

    @torch.no_grad()
    def predict_batch(self, batch: Any, **kwargs: Any) -> dict[str, Any]:
        """What Catalyst's `predict_loader` yields."""
        features = supervised.named(to_device(batch, self.engine.device))["features"]
        return {"logits": self.model(features, **kwargs)}

    def predict_loader(self, *, engine: Any = None, cpu: bool = False, **arguments: Any) -> Any:
        return super().predict_loader(engine=build_engine(engine or self.engine, cpu), **arguments)

    def get_engine(self) -> Engine:
        return self._engine

    def get_loggers(self) -> dict[str, Any]:
        return dict(self._loggers or {})

    def get_callbacks(self) -> dict[Any, Any]:
        given: Any = self._callbacks or {}
        callbacks = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
        asked = {
            "_timer": self._timeit and dl.TimerCallback,
            "_check": self._check and dl.CheckRunCallback,
            "_overfit": self._overfit and dl.BatchOverfitCallback,
            "_profile": self._profile
            and dl.ProfilerCallback(
                profiler_kwargs={}, tensorboard_path=str(Path(self._logdir or ".", "tb_profile"))
            ),
            "progress": self._verbose and "progress",
        }
        return {name: spec for name, spec in asked.items() if spec} | callbacks

    def _run(self) -> None:
        self.engine = build_engine(self.get_engine())
        self._run_local()

    def on_experiment_start(self, runner: Any) -> None:
        self.run_seed = self.engine.from_main(
            secrets.randbits(32) if self.seed is None else self.seed
        )
        torch.backends.cudnn.benchmark = self.seed is None
        torch.backends.cudnn.deterministic = self.seed is not None
        rng.seed_all(self.run_seed)
        self._setup_loaders()
        self._setup_components()
        self._setup_callbacks()
        self._check_input()
        loggers = slots.prepare_named(components.LOGGERS, "loggers", self._logger_specs())
        self._begin(Path(self._logdir) if self._logdir else None, loggers)
        if not self._nothing_to_do:
            self._describe()

    def on_epoch_end(self, runner: Any) -> None:
        trained = self.epoch_step == 1 and self.step and self.started_from is None
        if trained and self.optimizers and not self.updater.has_ever_stepped:
            warn("no optimiser has stepped in this epoch; call self.update(loss) in train_step")
        super().on_epoch_end(runner)

    def _setup_loaders(self) -> None:
        specs = {**self.get_loaders(), **self._added_loaders}
        self.loaders = slots.build_loaders(specs, self.settings.phase)
        if dry_run_requested() if self._dry_run is None else self._dry_run:
            ranks = self.engine.num_processes
            self.loaders = {name: FewBatches(each, ranks) for name, each in self.loaders.items()}
            self.settings.steps = self.settings.steps_per_epoch = DRY_RUN_STEPS
            if self._logdir:
                logdir = Path(self._logdir)
                self._logdir = logdir.parent / "dry-runs" / dry_run_name(logdir.name)
        lengths = [length(each) for name, each in self.loaders.items() if name.startswith("train")]
        per_epoch = sum(math.ceil((n or 0) / self.settings.accumulate) for n in lengths)
        self.total_steps = self.settings.steps or (
            per_epoch * self.num_epochs if all(lengths) else None
        )

    def _setup_components(self) -> None:
        self.model = slots.build_models(self.get_model())
        self.criterion = slots.build_criteria(self.get_criterion())
        self.engine.prepare(*self.models.values(), *by_name(self.criterion, "loss").values())
        for model in self.models.values():
            self.engine.copy_from_main([*model.parameters(), *model.buffers()])
        self.freeze(*self.settings.freeze)
        given = self.get_optimizer(model=self.model)
        self.optimizer = slots.build_optimizers(given, self.models)
        clips = slots.clip_norms(given, self._default_clip if self._clip is None else self._clip)
        self.updater = Updater(self.engine, self.models.values(), self.optimizers, clips)
        self._scheduler_specs = self.get_scheduler(optimizer=self.optimizer)
        total = self.total_steps if self._trains else 1
        self.scheduler = slots.build_schedulers(self._scheduler_specs, self.optimizers, total)

    def _setup_callbacks(self) -> None:
        usual = dict(self._default_callbacks)
        if self._valid_metric:
            mode = {True: "min", False: "max", None: None}[self._minimize_valid_metric]
            loader = self._valid_loader or default_metric(self.loaders).partition(".")[0]
            usual["best"] = {"monitor": f"{loader}.{self._valid_metric}", "mode": mode}
        given = {**self.get_callbacks(), **self._added}
        builders = slots.prepare_named(components.CALLBACKS, "callbacks", usual | given)
        self.callbacks = {name: build(logdir=self._logdir) for name, build in builders.items()}
        if not self._trains:  # nothing to rank or to stop
            self.callbacks = {
                name: callback
                for name, callback in self.callbacks.items()
                if not isinstance(callback, KeepBest | EarlyStop)
            }
        if self.overrides("handle_batch", Loop):  # plain Catalyst: the user does all of the step
            return
        if not self.overrides("train_step", BaseRunner):
            self.callbacks |= supervised.missing_callbacks(self)
        if self._trains and not self.has_callback(ISchedulerCallback):
            self.callbacks |= {
                f"_schedule_{name}": Schedule(
                    name, slots.slot_key(spec, "interval"), slots.slot_key(spec, "monitor")
                )
                for name, spec in by_name(self._scheduler_specs, "net").items()
            }

    def _check_input(self) -> None:
        for name in filter(lambda name: name.startswith("train"), self.loaders):
            self.feed_for(name)
        for callback in self.callbacks.values():
            self._check_extension(callback)

    def _check_extension(self, extension: Any) -> None:
        if isinstance(extension, Callback):
            extension.check(self)

    def extend(self, extension: Any, name: str | None = None) -> Any:
        extension = super().extend(extension, name)
        if self._in_loop:
            self._check_extension(extension)
        return extension

    def _logger_specs(self) -> dict[str, Any]:
        given = self.get_loggers()
        has_console = any(isinstance(logger, dl.ConsoleLogger) for logger in given.values())
        usual: dict[str, Any] = {} if has_console else {"console": {}}
        return usual | (defaults.FOLDER_LOGGERS if self._logdir else {}) | given

    def _describe(self) -> None:
        for name, loader in self.loaders.items():
            if hasattr(loader, "description"):
                say(f"{name}: {loader.description}")
            for note in getattr(loader, "notes", []) if self.engine.is_main_process else ():
                warn(f"{name}: {note}")
            for reason in loader.skipped if isinstance(loader, Stream) else ():
                record(f"{name}: left out: {reason}")
        ranks = self.engine.num_processes
        say(f"device: {self.engine.device}" + (f", {ranks} ranks" if ranks > 1 else ""))
        compiles = self.engine.config.compile is True and self._trains
        if compiles and not self._has_built_in_step and self.engine.is_main_process:
            warn(
                "engine.compile compiles only CompressionRunner's own train_step, which this run "
                "does not have or overrides. For a step of your own, call model.compile()"
            )

    @property
    def _has_built_in_step(self) -> bool:
        return False
