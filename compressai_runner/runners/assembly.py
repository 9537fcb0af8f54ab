"""Builds a run's loaders, models, optimisers, task and callbacks from what `train` was given."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from catalyst import dl
from catalyst.core.callback import ISchedulerCallback
from catalyst.core.misc import get_original_callback
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from compressai_runner.callbacks.best import KeepBest
from compressai_runner.callbacks.early_stop import EarlyStop
from compressai_runner.callbacks.schedule import LateSchedule, Schedule
from compressai_runner.config import defaults, dry_runs
from compressai_runner.config.components import CALLBACKS, LOGGERS, MODELS, TASKS
from compressai_runner.config.schema import as_spec
from compressai_runner.data.streams.stream import Stream
from compressai_runner.loggers.stock import in_place_of
from compressai_runner.optim.schedules import WarmupDecay
from compressai_runner.optim.stepping import held
from compressai_runner.runners import slots, supervised
from compressai_runner.runners.dry_run import shrink
from compressai_runner.support.console import record, say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.declaration import class_of, medium_of_task
from compressai_runner.tasks.task import Task
from compressai_runner.training.components import Components, by_name, main_of
from compressai_runner.training.hooks import Extensions
from compressai_runner.training.resumable_loader import length
from compressai_runner.training.state import RunState
from compressai_runner.training.updater import Updater
from compressai_runner.training.wrapping import wrappers_of

_NOT_COMPILED = (
    "engine.compile compiles only CompressionRunner's own train_step, which this run does not have "
    "or overrides. For a step of your own, call model.compile()"
)


class Assembly:
    """Fills in the `Components` as each run starts, and remembers what they were made from."""

    def __init__(self, state: RunState, components: Components, extensions: Extensions) -> None:
        self._state, self._components, self._extensions = state, components, extensions
        #: The arguments of `train` by these names. A plain `BaseRunner` has no task.
        self.task: Any = None
        self.clip: float | None = None
        self.dry_run: bool | None = None
        #: What `add_loader` and `extend` have added, which lasts from one run to the next.
        self.added_loaders: dict[str, Any] = {}
        self.added_callbacks: dict[str, Any] = {}
        #: The `models`, `optimizers` and `schedulers` as they were given, each by name.
        self.specs: dict[str, dict[str, Any]] = {}

    def build_loaders(self, given: Mapping[str, Any]) -> None:
        """Build the loaders and count the run's steps. A dry run is first shrunk and moved."""
        state, settings, medium = self._state, self._state.settings, medium_of_task(self.task)
        specs = {**given, **self.added_loaders}
        if dry_runs.is_wanted(self.dry_run):
            ranks = self._components.engine.num_processes
            specs = shrink(settings, specs, ranks, of_clips="frames" in medium.options)
            if state.logdir:
                state.logdir = Path(*dry_runs.place(state.logdir.parent, state.logdir.name))
        self._components.loaders = slots.build_loaders(specs, settings.phase, medium.samples)
        sizes = [length(loader) or 0 for loader in self._components.training_loaders.values()]
        by_epochs = sum(math.ceil(size / settings.accumulate) for size in sizes) * state.num_epochs
        state.total_steps = settings.steps or (by_epochs if all(sizes) else None)

    def build_components(self, runner: dl.Runner, default_clip: float) -> None:
        """Build what the runner's `get_*` methods give, and the task."""
        parts, engine, declared = self._components, self._components.engine, class_of(self.task)
        models = _with_default_models(runner.get_model(), declared.default_models)
        parts.model = slots.build_models(models, medium_of_task(self.task).samples)
        parts.criterion = slots.build_criteria(runner.get_criterion())
        engine.prepare(*parts.models.values(), *parts.criteria.values())
        for model in parts.models.values():
            engine.copy_from_main([*model.parameters(), *model.buffers()])
        runner.freeze(*self._state.settings.freeze)

        optimizers = runner.get_optimizer(model=parts.model)
        for name, spec in declared.default_optimizers.items():
            if not _trains(optimizers, name, parts.models[name]):
                optimizers = by_name(optimizers, "net") | {name: spec}
        parts.optimizer = slots.build_optimizers(optimizers, parts.models)
        clips = slots.clip_norms(optimizers, default_clip if self.clip is None else self.clip)
        wrappers = wrappers_of(engine, parts.models) if parts.trains else {}
        parts.updater = Updater(engine, parts.models.values(), parts.optimizers, clips, wrappers)

        schedulers = runner.get_scheduler(optimizer=parts.optimizer)
        total = self._state.total_steps if parts.trains else 1
        parts.scheduler = slots.build_schedulers(schedulers, parts.optimizers, total)

        self.specs = {"models": by_name(models, "model"), "optimizers": by_name(optimizers, "net")}
        self.specs["schedulers"] = by_name(schedulers, "net")
        main = as_spec(main_of(self.specs["models"]))
        parts.factory = MODELS.resolve(main["type"], "model") if isinstance(main, Mapping) else main
        parts.task = None if self.task is None else self._build_task()

    def _build_task(self) -> Task:
        parts = self._components
        context = {"model": parts.main_model, "models": parts.models}
        if callable(parts.criterion):
            context["loss"] = parts.criterion
        task = TASKS.build(self.task, "task", **context)
        if not isinstance(task, Task):
            found = type(task).__name__
            raise InputError(f"it gives a {found}. Subclass compressai_runner.Task.", "task")
        return task

    def build_callbacks(self, given: Mapping[Any, Any]) -> None:
        """Build the given callbacks, and those that the task, the step and the schedulers need."""
        parts, extensions = self._components, self._extensions
        builders = slots.prepare_named(CALLBACKS, "callbacks", {**given, **self.added_callbacks})
        built = {name: build(logdir=self._state.logdir) for name, build in builders.items()}
        if not parts.trains:  # there is nothing to rank or to stop
            built = {n: c for n, c in built.items() if not isinstance(c, KeepBest | EarlyStop)}
        elif parts.task is not None:
            built |= parts.task.training_callbacks()
        extensions.replace(built)
        has_own_step = parts.overridden & {"handle_batch", "train_step"}
        if parts.task is None and parts.optimizers and not has_own_step:
            extensions.replace(extensions.named | supervised.missing_callbacks(extensions))
        if parts.trains:
            extensions.replace(extensions.named | self._schedules())

    def _schedules(self) -> dict[str, Schedule]:
        """Return a callback for each scheduler that none of Catalyst's is there to step."""
        is_plain = "handle_batch" in self._components.overridden  # the user does all of the step
        given, found = map(get_original_callback, self._extensions.named.values()), {}
        steppers = [each for each in given if isinstance(each, ISchedulerCallback)]
        for name, scheduler in self._components.schedulers.items():
            own = [c for c in steppers if getattr(c, "scheduler_key", None) in (None, name)]
            for callback in own:
                if isinstance(scheduler, WarmupDecay) and hasattr(callback, "mode"):
                    callback.mode = callback.mode or "batch"  # Catalyst would guess "epoch"
            # Another library's scheduler does not tell whether the user's step has stepped it.
            is_users = is_plain and not isinstance(scheduler, LRScheduler)
            if not own and not is_users:
                spec = self.specs["schedulers"][name]
                keys = slots.slot_key(spec, "interval"), slots.slot_key(spec, "monitor")
                found[f"_schedule_{name}"] = (LateSchedule if is_plain else Schedule)(name, *keys)
        return found

    def logger_builders(self, given: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
        """Check the loggers' settings, and return what builds each once the run has its folder."""
        has_console = any(isinstance(logger, dl.ConsoleLogger) for logger in given.values())
        usual: dict[str, Any] = {} if has_console else {"console": {}}
        if self._state.logdir:
            usual |= defaults.FOLDER_LOGGERS
        given = {name: in_place_of(logger) for name, logger in given.items()}
        return slots.prepare_named(LOGGERS, "loggers", {**usual, **given})

    def describe(self, warnings: list[str]) -> None:
        """Print the run's data, device and warnings. Call it once train.log is open."""
        parts, engine = self._components, self._components.engine
        if not engine.is_main_process:
            return
        for name, loader in parts.loaders.items():
            if hasattr(loader, "description"):
                say(f"{name}: {loader.description}")
            for note in getattr(loader, "notes", []):
                warn(f"{name}: {note}")
            if isinstance(loader, Stream):
                for reason in loader.skipped:
                    record(f"{name}: left out: {reason}")
        ranks = engine.num_processes
        say(f"device: {engine.device}" + (f", {ranks} ranks" if ranks > 1 else ""))
        if parts.task is not None:
            for remark in parts.task.check_remarks():
                say(remark)
        if engine.config.compile is True and parts.trains and not parts.has_built_in_step:
            warn(_NOT_COMPILED)
        for warning in warnings:
            warn(warning)


def _with_default_models(given: Any, needed: Mapping[str, Any]) -> Any:
    """Add the further models that a task needs, unless the run may have one under another name."""
    models = by_name(given, "model")
    missing = {name: spec for name, spec in needed.items() if name not in models}
    if not models or not missing:
        return given
    if unknown := [name for name in models if name not in needed][1:]:
        name, spec = next(iter(missing.items()))
        other = unknown[-1] if unknown[-1] != "model" else next(iter(models))
        cure = f"Give `{other}` this name, or else set this to {as_spec(spec)['type']}."
        raise InputError(f"the task needs one. {cure}", f"models.{name}")
    return models | missing


def _trains(optimizers: Any, name: str, model: Any) -> bool:
    """Return whether one of the optimisers, ready or as a spec, is for this model."""
    for key, spec in by_name(optimizers, "net").items():
        holds_it = isinstance(spec, Optimizer) and set(model.parameters()) & set(held([spec]))
        if holds_it or name in (key, slots.slot_key(spec, "model")):
            return True
    return False
