"""BaseRunner, the Catalyst facade that steps, callbacks and loggers see."""

import contextlib
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from catalyst import dl
from catalyst.utils.misc import maybe_recursive_call
from torch import Tensor, nn
from torch.optim import Optimizer

from compressai_runner.callbacks.schedule import LateSchedule
from compressai_runner.config import defaults
from compressai_runner.config.components import CALLBACKS
from compressai_runner.config.schema import Settings, loader_kind, validate
from compressai_runner.config.signatures import is_of_this_package
from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.models.weights.state_dicts import Weights
from compressai_runner.models.weights.updating import update_tables
from compressai_runner.runners import slots, supervised
from compressai_runner.runners.assembly import Assembly
from compressai_runner.runners.given import Given
from compressai_runner.runners.session import FromConfig, Session
from compressai_runner.runners.views import viewing
from compressai_runner.store.checkpoint import read_checkpoint
from compressai_runner.support import rng
from compressai_runner.support.console import say, surviving_closed_output, warn
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.support.notebook import in_jupyter
from compressai_runner.tasks.declaration import medium_of_task
from compressai_runner.training.batches import to_device
from compressai_runner.training.checkpoints.snapshots import load_models
from compressai_runner.training.components import Components
from compressai_runner.training.engine import Engine, build_engine
from compressai_runner.training.hooks import Events, Extensions
from compressai_runner.training.meters import to_floats
from compressai_runner.training.monitor import default_metric
from compressai_runner.training.preflight import check_run
from compressai_runner.training.run_weights import RunWeights
from compressai_runner.training.state import RunState
from compressai_runner.training.superlogger import Superlogger, as_image

_STEP_METHODS = ("handle_batch", "train_step", "infer_step", "train_end", "valid_end", "infer_end")


@viewing("run_components", "engine loaders model criterion optimizer scheduler updater")
@viewing("superlogger", "loggers")
@viewing(
    "run_state",
    """
    settings total_steps run_seed folder started_from expected_metrics experiment_metrics
    step batch_step sample_step need_early_stop epoch_step epoch_is_open epoch_metrics
    loader loader_key is_train_loader is_valid_loader is_infer_loader loader_metrics batch_meters
    loader_batch_size loader_batch_len loader_sample_len loader_batch_step loader_sample_step
    batch batch_size output batch_metrics step_metrics
    """,
)
class BaseRunner(dl.Runner):
    """A `catalyst.dl.Runner` with meters, provenance, hooks, exact resume and more loggers.

    Use it as it is for supervised training, or override `train_step`, `valid_step` and
    `infer_step`, or Catalyst's `handle_batch`. As a context manager, it keeps the loggers open
    until the block ends, saves a checkpoint if an error leaves the loop, and gives `last.pt` to
    the loggers as the artifact `checkpoint`.

    Args:
        model: The model, or several by name. `train` can give it instead.
        engine: A device's name, a config's `engine` section, or a Catalyst engine.

    Attributes:
        step: The number of optimiser steps so far, counting the one in progress.
        epoch_step: The number of epochs so far, counting the one in progress.
        loader_key: The name of the current loader, or None until the first one starts.
        is_train_loader: Whether the current loader is a training loader.
        batch: The current batch, on the device.
        output: What `handle_batch` returned for the current batch, after any `output_proc` hooks.
        batch_metrics: The current batch's metrics by name. They may be tensors on the device.
        batch_meters: The running mean of each scalar given to `update_batch_metrics`, over the
            current loader.
        step_metrics: The last training metrics that were logged, as floats.
        loader_metrics: The current loader's means, which are filled in before `on_loader_end`.
        epoch_metrics: This epoch's metrics by loader, as in `epoch_metrics["valid"]["loss"]`. Those
            of no loader are under `_epoch_`.
        expected_metrics: Metric names by loader, where they are known before the loader has run.
        memo: A dict that extensions share as scratch space. It is not saved in checkpoints.
        run_seed: The seed in use, which is drawn at random if `seed` is None.
        started_from: The path of the checkpoint that this attempt began with, or None.
    """

    _default_callbacks: ClassVar[dict[str, Any]] = defaults.CALLBACKS
    _default_clip = 0.0

    engine: Engine
    loaders: dict[str, Any]
    loggers: dict[str, Any]
    exception: BaseException | None
    _logdir: str | Path | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # A subclass may set `model` or another view before it calls `__init__`.
        runner = super().__new__(cls)
        runner.run_state, runner.run_components = RunState(), Components()
        runner.superlogger = Superlogger(runner.run_state, runner)
        return runner

    def __init__(self, model: Any = None, engine: Any = None) -> None:
        self.memo: dict[str, Any] = {}
        self.extensions = Extensions(self, self.memo)
        super().__init__(model=model, engine=engine)
        self._assembly = Assembly(self.run_state, self.run_components, self.extensions)
        self._weights = RunWeights(self.run_components, self.extensions)
        self._from_config: FromConfig | None = None
        self._session = self._new_session()
        self._stays_open = False
        self._first_engine = engine
        # What `train` sets, for subclasses that override the `get_*` methods and call `run`.
        self._engine, self._model = engine, model
        self._loaders = self._loggers = self._callbacks = None
        self._criterion = self._optimizer = self._scheduler = None

    # Running.

    def train(
        self,
        *,
        loaders: Mapping[str, Any] | None = None,
        clip: float | None = None,
        dry_run: bool | None = None,
        **arguments: Any,
    ) -> None:
        """Train, or resume the run that `logdir` holds.

        Args:
            loaders: Iterables of batches, or their settings. Names start with `train`, `valid`
                or `infer`.
            clip: The largest gradient norm. 0 turns clipping off.
            dry_run: Whether to try only a few small steps, in a folder of their own. By
                default, the variable `DRY_RUN` decides.
            **arguments: Those of Catalyst's `Runner.train`, and the config keys `steps`,
                `steps_per_epoch`, `accumulate`, `phase`, `freeze`, `init_from`, `init`,
                `load_from`, `log_every`, `checkpoint_minutes` and `divergence`.

        Raises:
            InputError: If a setting, the data or the checkpoint to start from cannot be used, or
                `logdir` holds a run with other settings.
            RunError: If the run has started and cannot go on.
        """
        own = {key: arguments.pop(key) for key in Settings.model_fields if key in arguments}
        self.settings = validate(Settings, {k: v for k, v in own.items() if v is not None})
        self._assembly.clip, self._assembly.dry_run = clip, dry_run
        self._from_config = arguments.pop("from_config", None)
        cpu, fp16 = arguments.pop("cpu", False), arguments.pop("fp16", False)
        # An earlier run's engine stays, unless these flags ask for another.
        usual = self._first_engine if cpu or fp16 else self.engine
        engine = build_engine(arguments.pop("engine", None) or usual, cpu, fp16)
        if arguments.pop("ddp", False) and engine.num_processes == 1:
            raise InputError("start the script by torchrun instead.", "ddp")
        arguments.setdefault("verbose", in_jupyter())
        super().train(loaders=loaders or {}, engine=engine, **arguments)

    @surviving_closed_output()
    def run(self) -> Any:
        """Run with the components that Catalyst's `get_*` methods give, as `train` does.

        Returns:
            The runner.
        """
        self._session.close()
        self._session = session = self._new_session()
        try:
            self._run_session()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.exception = error
            session.status.note_failure(error)
            self._run_event("on_exception")
        finally:
            session.release()
            if not self._stays_open:
                session.close()
        return self

    def _new_session(self) -> Session:
        config = self._from_config or FromConfig()
        self.loggers, self.folder, self.superlogger.references = {}, None, config.references
        events = Events(
            self.extensions,
            fire=self._run_event,
            handle_batch=lambda batch: self.handle_batch(batch=batch),
            handle_outputs=lambda method, outputs: getattr(self, method)(outputs),
            score_loader=self._loader_scores,
            log_metrics=lambda metrics, scope: self.log_metrics(metrics, scope=scope),
        )
        return Session(self, events, self._weights, config, self._resume)

    def _run_session(self) -> None:
        self.engine = build_engine(self.get_engine())
        self.on_experiment_start(self)
        if self._from_config and self._from_config.check_only:
            return
        if self._session.start.kind != "finished":
            self._session.run_loop(self._speedups)
        elif not self._session.stage.is_last:
            return
        else:
            early = " It was stopped early." if self.need_early_stop else ""
            say(
                f"This run is finished, at step {self.step}.{early} More steps or epochs extend it."
            )
        self._after_run()

    def __enter__(self) -> Any:
        self._stays_open = True
        return self

    @surviving_closed_output()
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._stays_open = False
        self._session.leave_block(error)

    def __repr__(self) -> str:
        facts = [f"{name}={type(model).__name__}" for name, model in self.models.items()]
        total = self.settings.steps or self.total_steps
        facts += [f"step={self.step}" + (f"/{total}" if total else ""), f"epoch={self.epoch_step}"]
        if self.loaders:
            facts.append(f"loaders={list(self.loaders)}")
        if isinstance(self.engine, Engine):
            facts.append(f"device={self.engine.device}")
        if self._logdir:
            facts.append(f"logdir={str(self._logdir)!r}")
        return f"{type(self).__name__}({', '.join(facts)})"

    def stop(self) -> None:
        """End the run early. The current epoch is validated, coded and saved first."""
        self.need_early_stop = True

    def reset(self) -> None:
        """Forget all progress, as at the start of a new run. The weights stay."""
        self.run_state.reset()
        self._session.feeds.reset()
        self._session.guard.reset()
        self.exception = None
        self.memo.clear()
        self.extensions.call("on_reset")

    def save_checkpoint(self) -> None:
        """Write `last.pt`, as the loop does by itself. Under torchrun, call it on every rank."""
        self._session.checkpoints.save()

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended or, during an epoch, whether that is the last one."""
        return self.run_state.is_finished

    # The step, which subclasses override.

    def handle_batch(self, batch: Any) -> Any:
        """Pass a batch to `train_step`, `valid_step` or `infer_step`, by its loader's name.

        Args:
            batch: The batch, on the device.

        Returns:
            What that step returns.
        """
        return getattr(self, f"{loader_kind(self.loader_key)}_step")(batch)

    def train_step(self, batch: Any) -> Any:
        """Handle a training batch. By default, features go in and logits come out, as in Catalyst.

        A step of your own computes a loss, reports it by `update_batch_metrics`, and passes it
        to `update`.

        Args:
            batch: The batch, on the device.

        Returns:
            Anything. It becomes `output`.
        """
        return supervised.forward(self, batch)

    #: As `train_step`, for the batches of the other loaders. They run without gradients.
    valid_step = infer_step = train_step

    def train_end(self, outputs: list[Any]) -> Mapping[str, Any] | None:
        """Override it to get the outputs of a training loader's steps. Otherwise none is kept.

        Args:
            outputs: What `train_step` returned for each batch.

        Returns:
            Scalars by name, which join the loader's metrics, or None. Several ranks' are averaged.
        """
        return None

    #: As `train_end`, for the other loaders.
    valid_end = infer_end = train_end

    def update(self, loss: Tensor, *optimizers: str) -> None:
        """Minimise a loss, with accumulation, loss scaling, clipping and the check for NaN.

        Args:
            loss: A scalar with a gradient.
            *optimizers: The names of the optimisers to step. By default, all.

        Raises:
            InputError: If there is no such optimiser, or all that it trains is frozen.
        """
        self.updater.update(loss, optimizers)

    def update_batch_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Report this batch's metrics, for the logs and the loader's means.

        Args:
            metrics: Scalars by name, each a mean over the batch's samples.
        """
        self.run_state.add_metrics(metrics)

    def _update_batch_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Call `update_batch_metrics`, under the name that CompressAI-Trainer's steps know."""
        self.update_batch_metrics(metrics)

    # The components.

    @property
    def models(self) -> dict[str, nn.Module]:
        """Every model by name, unwrapped. A single one is called `model`."""
        return self.run_components.models

    @property
    def model_module(self) -> Any:
        """The main model, without DataParallel, DDP or compilation around it."""
        return self.run_components.main_model

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """Every optimiser by name. A single one is called `net`."""
        return self.run_components.optimizers

    @property
    def schedulers(self) -> dict[str, Any]:
        """Every scheduler, under the name of its optimiser."""
        return self.run_components.schedulers

    @property
    def callbacks(self) -> dict[Any, Any]:
        """Every callback and extension by name. `runner[name]` gives one of them."""
        return self.extensions.named

    @callbacks.setter
    def callbacks(self, callbacks: Mapping[Any, Any]) -> None:
        self.extensions.replace(callbacks)

    def __getitem__(self, name: str) -> Any:
        if name not in self.callbacks:
            raise KeyError(f"no extension '{name}'. {suggest(name, map(str, self.callbacks))}")
        return self.callbacks[name]

    def __contains__(self, name: str) -> bool:
        return name in self.callbacks

    def extend(self, extension: Any, name: str | None = None) -> Any:
        """Add an extension to this run and the later ones.

        Args:
            extension: A Catalyst callback, any object with hooks, or the config of one.
            name: What other hooks and `runner[name]` know it by. By default, its class's name.

        Returns:
            The extension.

        Raises:
            InputError: If the name is taken, or a hook asks for something that is not there.
        """
        extension = CALLBACKS.build(extension, f"callbacks.{name or 'new'}")
        name = name or type(extension).__name__
        if name in self.callbacks:
            raise InputError(f"there is an extension '{name}' already. Give this one another name.")
        self.callbacks = self.callbacks | {name: extension}
        self._assembly.added_callbacks[name] = extension
        if self._session.in_loop:
            self.extensions.check(extension)
        return extension

    def remove_extension(self, name: str) -> Any:
        """Remove an extension.

        Args:
            name: The name that it was added under.

        Returns:
            The extension.

        Raises:
            KeyError: If there is none of that name.
            InputError: If another extension's hook asks for it.
        """
        extension = self[name]
        self.callbacks = {key: value for key, value in self.callbacks.items() if key != name}
        self._assembly.added_callbacks.pop(name, None)
        return extension

    def add_loader(self, name: str, loader: Any) -> None:
        """Add a loader to later runs, and to the next epochs of this one.

        Args:
            name: It starts with `train`, `valid` or `infer`.
            loader: An iterable of batches, or a loader's settings.

        Raises:
            InputError: If the name starts otherwise.
        """
        loader_kind(name)
        self._assembly.added_loaders[name] = loader
        if self._session.in_loop:
            samples = medium_of_task(self._assembly.task).samples
            added = slots.build_loaders({name: loader}, "all", samples)
            self.loaders = slots.in_running_order({**self.loaders, **added})

    # The weights.

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """List the parameters of all models.

        Returns:
            The main model's by their own names, and the others' after their model's name.
        """
        return self.run_components.named_parameters()

    def frozen_names(self) -> list[str]:
        """List the parameters that do not train.

        Returns:
            Their names, as in `named_parameters`.
        """
        return self.run_components.frozen_names()

    def freeze(self, *names: str) -> None:
        """Stop training some parameters.

        Args:
            *names: Modules (`g_a`), globs (`*.bias`) or the names of whole models.

        Raises:
            InputError: If a name matches nothing.
        """
        self._weights.set_trainable(names, False)

    def unfreeze(self, *names: str) -> None:
        """Train some parameters again.

        Args:
            *names: As for `freeze`.

        Raises:
            InputError: If a name matches nothing.
        """
        self._weights.set_trainable(names, True)

    def set_weights(self, states: Mapping[str, Weights]) -> None:
        """Replace the weights permanently, including EMA's, even during validation.

        Args:
            states: State dicts, by the names of their models.
        """
        self._weights.replace(states)

    def evaluation_weights(self) -> contextlib.AbstractContextManager[None]:
        """Use the weights that are scored and exported, such as EMA's, for a while.

        Returns:
            A context manager. Training's own weights come back when it ends.
        """
        return self._weights.for_evaluation()

    # Logging. Each method calls every logger that has it.

    def log_metrics(self, metrics: Mapping[str, Any], scope: str = "batch") -> None:
        """Log scalars.

        Args:
            metrics: Scalars by name. For an epoch, it may be a mapping of those by loader.
            scope: `batch`, `loader` or `epoch`.
        """
        if not self.loggers:
            return
        if scope == "epoch":
            nested = all(isinstance(value, Mapping) for value in metrics.values())
            groups = metrics if nested else {"_epoch_": metrics}
            values: dict[str, Any] = {"_epoch_": {}} | {k: to_floats(v) for k, v in groups.items()}
        else:
            values = to_floats(metrics)
        self.superlogger.log("log_metrics", metrics=values, scope=scope)

    def log_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Add to the run's hyperparameters. Loggers get all so far, since some keep one file.

        Args:
            hparams: Any nested mapping. Values under keys that look like secrets are hidden.
        """
        self.superlogger.log_hparams(hparams)

    def log_image(self, tag: str, image: Any, scope: str | None = None) -> None:
        """Log a picture.

        Args:
            tag: Its name.
            image: A Pillow image, or a tensor or array with its channels first or last.
            scope: Catalyst's scope, for the loggers that use one.

        Raises:
            ValueError: If it has other than 1, 3 or 4 channels.
        """
        if self.loggers:
            self.superlogger.log("log_image", tag=tag, image=as_image(image), scope=scope)

    def log_figure(self, tag: str, figure: Any, scope: str | None = None) -> None:
        """Log a figure.

        Args:
            tag: Its name.
            figure: A Plotly figure, which stays interactive, or a Matplotlib one.
            scope: Catalyst's scope, for the loggers that use one.
        """
        if hasattr(figure, "savefig"):
            self.log_image(tag, as_image(figure), scope)
        else:
            self.superlogger.log("log_figure", tag=tag, figure=figure, scope=scope)

    def log_distribution(self, tag: str, values: Any, scope: str | None = None) -> None:
        """Log a histogram.

        Args:
            tag: Its name.
            values: Samples of any shape. NaN and infinity are left out.
            scope: Catalyst's scope, for the loggers that use one.
        """
        samples = torch.as_tensor(values).detach().flatten().double().cpu().numpy()
        if (samples := samples[np.isfinite(samples)]).size:
            self.superlogger.log("log_distribution", tag=tag, values=samples, scope=scope)

    def log_artifact(
        self,
        tag: str,
        artifact: object = None,
        path_to_artifact: str | Path | None = None,
        scope: str | None = None,
    ) -> None:
        """Log a file.

        Args:
            tag: Its name.
            artifact: Its content, as text or bytes.
            path_to_artifact: Where it lies, instead of its content.
            scope: Catalyst's scope, for the loggers that use one.
        """
        path = None if path_to_artifact is None else str(path_to_artifact)
        given = {"tag": tag, "artifact": artifact, "path_to_artifact": path, "scope": scope}
        self.superlogger.log("log_artifact", **given)

    def flush_log(self) -> None:
        """Make the loggers write what they hold."""
        self.superlogger.wait_for("flush_log")

    def close_log(self) -> None:
        """Close the loggers."""
        self.superlogger.wait_for("close_log")

    # Catalyst's events. Its own versions reseed, need a sized DataLoader, and log every batch.

    def _run_event(self, event: str) -> None:
        if event.endswith("_start"):
            getattr(self, event)(self)
        self.extensions.call(event, self)
        if not event.endswith("_start"):
            getattr(self, event)(self)
        if event == "on_epoch_end":
            for callback in self.callbacks.values():
                if isinstance(callback, LateSchedule):
                    callback.end_epoch(self)

    def on_experiment_start(self, runner: Any) -> None:
        seed = secrets.randbits(32) if self.seed is None else self.seed
        self.run_seed = self.engine.from_main(seed)
        torch.backends.cudnn.benchmark = self.seed is None
        torch.backends.cudnn.deterministic = self.seed is not None
        rng.seed_all(self.run_seed)
        self._build()
        if self.run_components.trains and not self._from_config:
            self._session.given = Given(self, self._assembly)  # before the checks use its objects
        warnings = check_run(self.run_state, self.run_components, self.extensions)
        if self._session.begin(self._assembly.logger_builders(self.get_loggers())):
            self._assembly.describe(warnings)

    def _build(self) -> None:
        """Build the loaders, the components and the callbacks, from Catalyst's `get_*` methods."""
        state, parts = self.run_state, self.run_components
        state.num_epochs = self.num_epochs
        state.logdir = logdir = Path(self._logdir) if self._logdir else None
        parts.has_own_runner = not is_of_this_package(type(self))
        parts.overridden = frozenset(filter(self._overrides, _STEP_METHODS))
        self._assembly.build_loaders(self.get_loaders())
        if state.logdir != logdir:  # a dry run's, which a user's `get_*` methods must see too
            self._logdir = state.logdir
        self._assembly.build_components(self, self._default_clip)
        self._session.guard_device()
        usual = dict(self._default_callbacks)
        if self._valid_metric:
            mode = {True: "min", False: "max", None: None}[self._minimize_valid_metric]
            loader = self._valid_loader or default_metric(self.loaders).partition(".")[0]
            usual["best"] = {"monitor": f"{loader}.{self._valid_metric}", "mode": mode}
        self._assembly.build_callbacks(usual | dict(self.get_callbacks()))

    def on_epoch_start(self, runner: Any) -> None:
        self.run_state.start_epoch()

    def on_loader_start(self, runner: Any) -> None:
        self.run_state.start_loader()
        maybe_recursive_call(self.model, "train", mode=self.is_train_loader)
        if self.is_infer_loader:
            for model in self.models.values():
                update_tables(model)

    def on_batch_start(self, runner: Any) -> None:
        self.run_state.start_batch(self.engine.num_processes)

    def on_batch_end(self, runner: Any) -> None:
        """Do nothing. Catalyst logs here, which would wait for the device at every batch."""

    def on_loader_end(self, runner: Any) -> None:
        self.log_metrics(self.loader_metrics, scope="loader")
        self.epoch_metrics[self.loader_key] = to_floats(self.loader_metrics)

    def on_epoch_end(self, runner: Any) -> None:
        trained = self.epoch_step == 1 and self.step and self.started_from is None
        if trained and self.optimizers and not self.updater.has_ever_stepped:
            warn("no optimiser has stepped in this epoch; call self.update(loss) in train_step")
        if skipped := int(self.updater.skipped):
            self.epoch_metrics["_epoch_"]["skipped_steps"] = skipped
        super().on_epoch_end(runner)

    def on_experiment_end(self, runner: Any) -> None:
        self._session.record_end()
        self.flush_log()

    # Catalyst's other methods.

    @torch.no_grad()
    def predict_batch(self, batch: Any, **kwargs: Any) -> dict[str, Any]:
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

    def _overrides(self, method: str) -> bool:
        """Return whether a user's subclass has its own version of a method."""
        owner = next(cls for cls in type(self).__mro__ if method in vars(cls))
        return not owner.__module__.startswith(f"{__package__}.")

    # What CompressionRunner extends.

    def _speedups(self, batches: int | None, earlier: Any) -> contextlib.AbstractContextManager:
        """Return a context in which the models' layers compute as the engine's settings say."""
        halved = self.models.values() if self.engine.half_type else ()
        return float32_entropy_models(halved, self.engine.device.type)

    def _loader_scores(self) -> dict[str, float]:
        """Return the metrics of the loader that has just run, other than the meters' means."""
        return {}

    def _after_run(self) -> None:
        """Leave the models as the caller expects them, whether the run ended now or earlier."""
        if self._load_best_on_end and self._logdir:
            best = self.folder.best if self.folder and self.folder.best.exists() else None
            if found := self.engine.from_main(best and (read_checkpoint(best), best)):
                load_models(self.models, *found)
