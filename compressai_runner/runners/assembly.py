"""Builds a runner's loaders, models, optimisers, callbacks and loggers from what `train` got."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from catalyst import dl
from catalyst.core.callback import ISchedulerCallback
from catalyst.core.misc import get_original_callback
from torch.optim.lr_scheduler import LRScheduler

from compressai_runner.callbacks.best import KeepBest
from compressai_runner.callbacks.early_stop import EarlyStop
from compressai_runner.callbacks.schedule import LateSchedule, Schedule
from compressai_runner.config import components, defaults
from compressai_runner.config.loading import dry_run_requested
from compressai_runner.config.schema import as_spec
from compressai_runner.data.streams.stream import Stream
from compressai_runner.optim.schedules import WarmupDecay
from compressai_runner.runners import slots, supervised
from compressai_runner.runners.slots import by_name
from compressai_runner.support.console import record, say, warn
from compressai_runner.training.monitor import default_metric
from compressai_runner.training.preflight.dry_run import shrink
from compressai_runner.training.resumable_loader import length
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.updater import Updater
from compressai_runner.training.wrapping import wrappers_of

_NOT_COMPILED = (
    "engine.compile compiles only CompressionRunner's own train_step, which this run does not have "
    "or overrides. For a step of your own, call model.compile()"
)


class Assembly:
    """The runner's part that puts its components in place, at the start of each run."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        #: The arguments of `train` by these names.
        self.clip: float | None = None
        self.dry_run: bool | None = None
        #: What `add_loader` and `extend` have added, which lasts from one run to the next.
        self.added_loaders: dict[str, Any] = {}
        self.added_callbacks: dict[str, Any] = {}
        #: The `models`, `optimizers` and `schedulers` as they were given, each by name.
        self.specs: dict[str, dict[str, Any]] = {}
        #: The class or function that the main model was built by, or else the model.
        self.factory: Any = None

    def loaders(self) -> None:
        """Build the loaders, shrink them for a dry run, and set `runner.total_steps`."""
        runner, settings = self._runner, self._runner.settings
        specs = {**runner.get_loaders(), **self.added_loaders}
        runner.loaders = slots.build_loaders(specs, settings.phase, runner._samples)
        if dry_run_requested() if self.dry_run is None else self.dry_run:
            shrink(runner)
        sizes = [length(each) for name, each in runner.loaders.items() if name.startswith("train")]
        by_epochs = (
            sum(math.ceil((n or 0) / settings.accumulate) for n in sizes) * runner.num_epochs
        )
        runner.total_steps = settings.steps or (by_epochs if all(sizes) else None)

    def components(self) -> None:
        """Build the models, the criterion, the optimisers and the schedulers."""
        runner, engine = self._runner, self._runner.engine
        models = runner._model_specs()
        runner.model = slots.build_models(models, runner._samples)
        runner.criterion = slots.build_criteria(runner.get_criterion())
        engine.prepare(*runner.models.values(), *by_name(runner.criterion, "loss").values())
        for model in runner.models.values():
            engine.copy_from_main([*model.parameters(), *model.buffers()])
        runner.freeze(*runner.settings.freeze)
        given = runner._optimizer_specs()
        runner.optimizer = slots.build_optimizers(given, runner.models)
        clips = slots.clip_norms(given, runner._default_clip if self.clip is None else self.clip)
        wrappers = wrappers_of(engine, runner.models) if runner._trains else {}
        runner.updater = Updater(engine, runner.models.values(), runner.optimizers, clips, wrappers)
        schedulers = runner.get_scheduler(optimizer=runner.optimizer)
        total = runner.total_steps if runner._trains else 1
        runner.scheduler = slots.build_schedulers(schedulers, runner.optimizers, total)
        self.specs = {"models": by_name(models, "model"), "optimizers": by_name(given, "net")}
        self.specs["schedulers"] = by_name(schedulers, "net")
        named = self.specs["models"]
        main = as_spec(named["model"] if "model" in named else next(iter(named.values())))
        is_named = isinstance(main, Mapping)
        self.factory = components.MODELS.resolve(main["type"], "model") if is_named else main

    def callbacks(self) -> None:
        """Build the default and given callbacks, and those that the step and schedulers need."""
        runner, usual = self._runner, dict(self._runner._default_callbacks)
        if runner._valid_metric:
            mode = {True: "min", False: "max", None: None}[runner._minimize_valid_metric]
            loader = runner._valid_loader or default_metric(runner.loaders).partition(".")[0]
            usual["best"] = {"monitor": f"{loader}.{runner._valid_metric}", "mode": mode}
        specs = {**usual, **runner.get_callbacks(), **self.added_callbacks}
        builders = slots.prepare_named(components.CALLBACKS, "callbacks", specs)
        built = {name: build(logdir=runner._logdir) for name, build in builders.items()}
        idle = () if runner._trains else (KeepBest, EarlyStop)  # with nothing to rank or to stop
        runner.callbacks = {name: c for name, c in built.items() if not isinstance(c, idle)}
        runner.callbacks |= runner._task_callbacks()
        is_plain = runner._overrides(
            "handle_batch"
        )  # as in Catalyst, the user does all of the step
        if not (is_plain or runner._overrides("train_step") or runner._has_built_in_step):
            runner.callbacks |= supervised.missing_callbacks(runner)
        if runner._trains:
            runner.callbacks |= self._schedules(is_plain)

    def _schedules(self, is_plain: bool) -> dict[str, Schedule]:
        """Return a callback for each scheduler that none of Catalyst's is there to step."""
        runner, found = self._runner, {}
        given = map(get_original_callback, runner.callbacks.values())
        steppers = [each for each in given if isinstance(each, ISchedulerCallback)]
        for name, spec in self.specs["schedulers"].items():
            own = [c for c in steppers if getattr(c, "scheduler_key", None) in (None, name)]
            for callback in own:
                if isinstance(runner.schedulers[name], WarmupDecay) and hasattr(callback, "mode"):
                    callback.mode = callback.mode or "batch"  # Catalyst would guess "epoch"
            # Another library's scheduler does not tell whether the user's step has stepped it.
            is_users = is_plain and not isinstance(runner.schedulers[name], LRScheduler)
            if not own and not is_users:
                keys = slots.slot_key(spec, "interval"), slots.slot_key(spec, "monitor")
                found[f"_schedule_{name}"] = (LateSchedule if is_plain else Schedule)(name, *keys)
        return found

    def logger_builders(self) -> dict[str, Callable[..., Any]]:
        """Check the loggers' settings, and return a function that builds each.

        They are built only once the run has its folder.
        """
        given = self._runner.get_loggers()
        has_console = any(isinstance(logger, dl.ConsoleLogger) for logger in given.values())
        usual: dict[str, Any] = {} if has_console else {"console": {}}
        usual |= defaults.FOLDER_LOGGERS if self._runner._logdir else {}
        return slots.prepare_named(components.LOGGERS, "loggers", usual | given)

    def describe(self, warnings: list[str]) -> None:
        """Print the run's data, device and warnings.

        Call it once train.log is open to keep them.
        """
        runner, engine = self._runner, self._runner.engine
        for name, loader in runner.loaders.items():
            if hasattr(loader, "description"):
                say(f"{name}: {loader.description}")
            for note in getattr(loader, "notes", []) if engine.is_main_process else ():
                warn(f"{name}: {note}")
            for reason in loader.skipped if isinstance(loader, Stream) else ():
                record(f"{name}: left out: {reason}")
        ranks = engine.num_processes
        say(f"device: {engine.device}" + (f", {ranks} ranks" if ranks > 1 else ""))
        for remark in runner._remarks():
            say(remark)
        if engine.config.compile is True and runner._trains and not runner._has_built_in_step:
            warnings = [_NOT_COMPILED, *warnings]
        for warning in warnings if engine.is_main_process else ():
            warn(warning)
