"""Wires a run's parts together, and starts and ends the run around its loop."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from catalyst import dl

from compressai_runner.config.references import Reference
from compressai_runner.config.schema import InitConfig, validate
from compressai_runner.data.streams.stream import Stream
from compressai_runner.runners.given import Given
from compressai_runner.runners.rebuilding import how_to_build
from compressai_runner.store.kept_code import BUILT_FROM
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import console, rng
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import RunError, describe
from compressai_runner.support.files import duplicate
from compressai_runner.training.checkpoints import source_changes
from compressai_runner.training.checkpoints.data_changes import data_facts
from compressai_runner.training.checkpoints.first_weights import FirstWeights, load_first_weights
from compressai_runner.training.checkpoints.linear_start import FirstTransforms, start_transforms
from compressai_runner.training.checkpoints.padding import settle_padding
from compressai_runner.training.checkpoints.saver import Checkpoints
from compressai_runner.training.checkpoints.snapshots import (
    Snapshots,
    check_optimizers,
    load_models,
)
from compressai_runner.training.checkpoints.stage import Stage
from compressai_runner.training.checkpoints.start import Start, check_same_settings, decide_start
from compressai_runner.training.components import Components
from compressai_runner.training.feeds import Feeds
from compressai_runner.training.guard.guard import Guard
from compressai_runner.training.hooks import Events
from compressai_runner.training.loop import Loop
from compressai_runner.training.resumable_loader import deaths_noticed_between_steps
from compressai_runner.training.run_weights import RunWeights
from compressai_runner.training.signals import Interrupted, Signals, exit_for
from compressai_runner.training.state import RunState
from compressai_runner.training.status import Status
from compressai_runner.training.turns import Turns
from compressai_runner.user_code import sources


@dataclass(frozen=True)
class FromConfig:
    """What a run from a config has, beside the arguments of `train`."""

    stage: Stage = field(default_factory=Stage)
    #: Whether only to check the run and any weights to start from, and write nothing.
    check_only: bool = False
    #: The digests, by stage, that a sweep found the code to have when it checked this run.
    checked_code: Mapping[str, str | None] = field(default_factory=dict)
    #: The config's values that came from the environment.
    references: Sequence[Reference] = ()


class Session:
    """One call of `train`. It holds the run's folder and loggers until `close`.

    It uses only the runner's public members. `resume` is that argument of Catalyst's `train`.
    """

    def __init__(
        self,
        runner: dl.Runner,
        events: Events,
        weights: RunWeights,
        config: FromConfig,
        resume: str | Path | None,
    ) -> None:
        state: RunState = runner.run_state
        parts: Components = runner.run_components
        self._runner, self._state, self._components, self._events = runner, state, parts, events
        self._weights, self._config, self._resume = weights, config, resume
        self.stage, extensions, log = config.stage, events.extensions, runner.superlogger
        self.status = Status(state, log)
        self.feeds = Feeds(state, parts)
        self.guard = guard = Guard(state, parts, self.feeds, weights)
        others = {"runner": runner, "watchdog": guard.watchdog, "recovery": guard.recovery}
        snapshots = Snapshots(state, parts, extensions, self.feeds, weights, others)
        self.checkpoints = Checkpoints(state, parts, extensions, snapshots, guard, log, self.status)
        self.start = Start()
        #: The settings of a run from Python, which has no config to be compared with.
        self.given: Given | None = None
        #: Whether the training loop has begun, and has not yet ended cleanly.
        self.in_loop = False
        self._open = contextlib.ExitStack()
        self._first: FirstWeights | FirstTransforms | None = None

    # Starting.

    def guard_device(self) -> None:
        """Until the run ends, keep code that asks for CUDA on the CPU, if there is no GPU."""
        models, task = self._components.models.values(), self._components.task
        guard = sources.device_guard(*models, task, getattr(task, "criterion", None))
        self._open.enter_context(guard)

    def begin(self, loggers: dict[str, Callable[..., Any]]) -> bool:
        """Decide the start, and open the folder and the loggers. Return whether the run goes on.

        This is the first point at which the run writes to disk, so all other input is checked
        before it.
        """
        runner, parts, check_only = self._runner, self._components, self._config.check_only
        folder = RunFolder(self._state.logdir) if self._state.logdir else None
        if check_only and (self.stage.number or (folder and folder.last.exists())):
            return False  # it will start from a checkpoint of its own
        runner.reset()
        self._weights.frozen_at_start = parts.frozen_names()
        with parts.engine.failing_together():
            is_main = parts.engine.is_main_process
            start = self._claim(None if check_only else folder) if is_main else None
        self.start = start = parts.engine.from_main(start)
        if start.kind == "finished" and not self.stage.is_last:
            return False
        self._load(start)
        if start.kind == "finished":
            # Its callbacks are never set up, and its models end with the weights that were scored.
            self.checkpoints.snapshots.restore(start.checkpoint | {"callbacks": {}}, start.path)
            load_models(parts.models, start.checkpoint, start.path)
        if start.kind == "finished" or check_only:
            return False
        if is_main:
            if self._state.folder:
                self._open_folder(self._state.folder, start)
            self.status.begin(parts.trains)
            self._announce(start)
            self._record_given(start)
            self._open_loggers(loggers, start)
            if start.changed_files:
                self.status.note_changes(list(start.changed_files), parts.trains)
        return True

    @property
    def _starts_linear(self) -> bool:
        """Whether the run, if it has no weights to start from, gets a linear start."""
        init = validate(InitConfig, self._state.settings.init, "init")
        return init.transforms is not None and self._components.trains

    def _claim(self, folder: RunFolder | None) -> Start:
        """Lock the folder and decide the start.

        Locking makes the folder. So a new run decides first, and a start that fails leaves none.
        """
        start_if_new = None if folder and folder.last.exists() else self._decide(None)
        if folder and start_if_new and start_if_new.kind == "init_from":
            load_first_weights(self._components, start_if_new, self._state.settings)  # do they fit?
        if start_if_new and start_if_new.kind == "fresh" and self._starts_linear:
            briefly = self._config.check_only
            self._first = start_transforms(self._state, self._components, briefly=briefly)
        if folder:
            self._open.enter_context(folder.claimed())
            self._state.folder = folder
        if start_if_new and not (folder and folder.has_results):
            return start_if_new
        return self._decide(folder)

    def _decide(self, folder: RunFolder | None) -> Start:
        """Decide the start, and refuse it if the settings or the code are not the run's."""
        parts, stage = self._components, self.stage
        start = decide_start(self._state, folder, stage, resume=self._resume, trains=parts.trains)
        if start.kind == "finished" and not stage.is_last:
            return start
        if folder and self.given:
            check_same_settings(start, folder, self.given.settings)
        code = source_changes.parts_of(parts, self._runner)
        return source_changes.with_code(parts, code, start, stage, self._config.checked_code)

    def _load(self, start: Start) -> None:
        """Load the starting weights, and refuse a checkpoint whose data or optimisers differ."""
        state, parts = self._state, self._components
        state.started_from, state.code_digest = start.path, start.code.digest
        if state.settings.steps:
            state.settings.steps += start.steps_before
        facts = data_facts(parts.loaders, parts.engine, start.checkpoint if start.is_own else {})
        facts |= source_changes.facts(source_changes.parts_of(parts, self._runner), start)
        facts |= self.stage.facts(start.steps_before) | settle_padding(parts, start, state.logdir)
        self.checkpoints.facts = facts | ({"given": self.given.settings} if self.given else {})
        if start.kind != "fresh":
            self._first = None  # a run that had lost last.pt has found an earlier checkpoint
        elif self._starts_linear:
            parts.engine.copy_from_main(parts.main_model.parameters())
        if start.has_state:
            if parts.trains:
                check_optimizers(parts.optimizers, start.checkpoint, start.path)
            self.checkpoints.snapshots.preview(start.checkpoint)
            load_models(parts.models, start.checkpoint, start.path)
        elif start.kind == "init_from":
            self._first = load_first_weights(parts, start, state.settings)

    def _record_given(self, start: Start) -> None:
        """Put the settings of a run from Python into its record, and before its loggers."""
        settings = self.given.with_arguments(self._built_from(start)) if self.given else {}
        if settings and self._state.folder:
            self._state.folder.note(given=settings)
        self._runner.superlogger.given = {k: v for k, v in settings.items() if k != "hparams"}

    def _built_from(self, start: Start) -> dict[str, Any]:
        """Record how `evaluate` builds the codec of a run from Python again, and return that."""
        parts, folder = self._components, self._state.folder
        is_codec = parts.task or any(hasattr(parts.main_model, n) for n in ("compress", "aux_loss"))
        if not (self.given and folder and is_codec):
            return {}
        found, reason = how_to_build(parts, self.given.models, self.given.task, folder)
        earlier = start.checkpoint.get(BUILT_FROM, {}) if start.is_own else {}
        if reason and "model" in earlier and not start.changed_files:
            found = earlier  # training may have changed the object, as by a counter in it
        elif reason:
            say(f"`evaluate` and `export` will need --model for this run: {reason.rstrip('.')}.")
        folder.note(**{BUILT_FROM: found})
        self.checkpoints.facts[BUILT_FROM] = found
        return found

    def _open_folder(self, folder: RunFolder, start: Start) -> None:
        facts: dict[str, Any] = {"attempt": folder.record.get("attempt", 0) + 1}
        if start.path and start.kind != "resume":
            facts["origin"] = str(start.path.resolve())
        if self._first:
            facts |= self._first.record()
        files = sources.source_files(*self._components.models.values())
        if adapted := sources.adaptations(files.values()):
            facts["code"] = adapted
        folder.note(**facts)
        self._open.enter_context(console.copied_to(folder.path / "train.log"))
        for line in sources.described(adapted):  # which was printed as the code was imported
            console.record(line)
        for path in start.damaged:
            warn(f"{path} is damaged; falling back to an earlier checkpoint")
            path.replace(path.with_suffix(".damaged"))
        if start.path and start.fell_back:
            if folder.last not in start.damaged:
                warn(f"{folder.last} is missing; falling back to {start.path.name}")
            duplicate(start.path, folder.last)

    def _announce(self, start: Start) -> None:
        state = self._state
        if stage := self.stage.name:
            say(f"Stage {stage}: steps {start.steps_before + 1} to {state.settings.steps}.")
        if start.kind == "init_from":
            say(f"Starting from the weights in {start.path}.")
        elif start.kind == "fresh" and (
            keys := sorted(state.settings.init.keys() - {"transforms"})
        ):
            warn(f"init.{keys[0]} does nothing without init_from")
        elif start.has_state and not (stage and state.step == start.steps_before):
            verb = "Resuming" if self._components.trains else "Evaluating"
            say(f"{verb} from step {state.step} ({start.path}).")
            if start.checkpoint.get("after_error"):
                warn("it was saved after an error in mid-step, so the run will not be exact")
        if self._first:
            self._first.announce()

    def _open_loggers(self, builders: dict[str, Callable[..., Any]], start: Start) -> None:
        runner, states = self._runner, start.checkpoint["loggers"] if start.is_own else {}
        self._open.callback(runner.close_log)
        self._open.callback(runner.flush_log)
        runner.superlogger.open(builders, states, self._components.trains)
        runner.log_hparams(runner.hparams)
        self.status.update()

    # Running.

    def run_loop(self, speedups: Callable[..., contextlib.AbstractContextManager]) -> None:
        """Run the loop, inside the context that `speedups(batches, earlier)` returns."""
        state, parts, engine = self._state, self._components, self._components.engine
        batches = state.total_steps and state.total_steps * state.settings.accumulate
        for loader in parts.loaders.values():  # before signals are deferred: it may take minutes
            if isinstance(loader, Stream):
                loader.prepare(engine.device, batches)
        earlier = self.start.checkpoint.get("engine") if self.start.has_state else None
        # torchrun passes a Ctrl-C on to ranks that have had it already.
        signals = Signals(impatient=engine.num_processes == 1)
        turns = Turns(state, parts, self._events, self.feeds, self._weights, signals)
        with (
            signals.caught(),
            deaths_noticed_between_steps(),
            parts.updater.guarding_optimizers(),
            speedups(batches, earlier),
        ):
            self._start_callbacks()
            self.in_loop = parts.trains
            try:
                self._run(Loop(state, engine, self._events, turns, self.checkpoints, self.guard))
            except Interrupted:
                number = next(filter(None, engine.from_all_ranks(signals.received)))
                self._save_before_leaving("a signal")
                raise exit_for(number) from None
            except Exception:
                if turns.left_whole:
                    with _keeping_first_error():
                        self._save_before_leaving("an error")
                raise
            self.in_loop = False
        self._weights.load_for_evaluation()  # the models end as last.pt has them
        self._events.extensions.call("after_run")
        self._events.fire("on_experiment_end")

    def _start_callbacks(self) -> None:
        start, extensions = self.start, self._events.extensions
        extensions.call("on_experiment_start", self._runner)
        extensions.call("before_run")
        self.checkpoints.snapshots.part_states()  # what cannot be saved fails now, not in an hour
        if start.has_state:
            self.checkpoints.restore(start.checkpoint, start.path)
            extensions.call("on_resume")
        else:
            seed, rank = self._state.run_seed, self._components.engine.process_index
            rng.seed_all(rng.derive(seed, rank) if rank else seed)
        self.start = replace(start, checkpoint={})  # to free its memory

    def _run(self, loop: Loop) -> None:
        if not self._components.trains:
            as_in_catalyst = self.start.kind == "fresh" and self._state.settings.phase == "all"
            loop.evaluate(self._state.num_epochs if as_in_catalyst else 1)
            return
        if self.guard.begin(self.start.path if self.start.is_own else None):
            self.checkpoints.save_as_healthy()
        self.status.update(rollbacks=self.guard.recovery.rollbacks)
        self.checkpoints.restart_clock()
        loop.train()

    # Ending.

    def _save_before_leaving(self, cause: str) -> None:
        was_training, self.in_loop = self.in_loop, False
        if was_training and self._state.logdir is not None and self.guard.may_replace_last:
            self.checkpoints.save()
            self._components.engine.any_rank(False)  # torchrun ends all ranks once one has left
            say(f"Stopped by {cause}, and saved at step {self._state.step}. Run it again to go on.")

    def record_end(self) -> None:
        """Mark the run as finished, or the stage if another one follows."""
        if not self._components.trains:
            return
        if self._state.folder:
            self.stage.keep_checkpoints(self._state.folder)
        self.guard.recovery.end()
        self.status.update(status="finished" if self.stage.is_last else "running")

    def release(self) -> None:
        """Let go of what only a running loop needs."""
        self.start = replace(self.start, checkpoint={})
        self.feeds.close()
        if self.given:
            self.given.note_end()

    def close(self) -> None:
        """Close the loggers, and unlock the folder."""
        self._open.close()

    def leave_block(self, error: BaseException | None) -> None:
        """End a `with` block: save if an error left the loop, and give the loggers last.pt."""
        folder = self._state.folder
        with self._open:
            if self.in_loop and folder and not isinstance(error, RunError):
                self.in_loop = False
                with _keeping_first_error():
                    self.feeds.undo_open_step()
                    if self.guard.may_replace_last:
                        self.checkpoints.save_alone()
            if folder and folder.last.exists():
                self._runner.log_artifact("checkpoint", path_to_artifact=folder.last)


@contextlib.contextmanager
def _keeping_first_error() -> Iterator[None]:
    """Only warn if saving after an error fails too, so that the first error is the one seen."""
    try:
        yield
    except Exception as failure:
        warn(f"no checkpoint could be saved after the error: {describe(failure)}")
