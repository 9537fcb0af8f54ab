"""Manages a run around its loop: claims the folder, starts, opens the loggers, and ends."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.data.streams.stream import Stream
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import console, rng
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import RunError
from compressai_runner.support.files import duplicate
from compressai_runner.training import source_changes, state
from compressai_runner.training.data_changes import data_facts
from compressai_runner.training.engine import build_engine
from compressai_runner.training.first_weights import FirstWeights, load_first_weights
from compressai_runner.training.loop import Interrupted
from compressai_runner.training.resumable_loader import deaths_noticed_between_steps
from compressai_runner.training.run_padding import settle_padding
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.signals import Signals, exit_for
from compressai_runner.training.stage import Stage
from compressai_runner.training.start import Start, check_same_settings, decide_start
from compressai_runner.user_code import sources


class Session:
    """The runner's part that starts and ends a run, and holds its folder and loggers."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.stage = Stage()
        #: Whether only to check the run and any weights to start from, and write nothing.
        self.check_only = False
        #: Whether the training loop has begun, and has not yet ended cleanly.
        self.in_loop = False
        #: Whether the folder and the loggers stay open after the run, as in a `with` block.
        self.stays_open = False
        #: Whether a config describes the run. If none does, `given` has its settings.
        self.has_config = False
        self.given: Any = None
        #: The digests, by stage, that a sweep found the code to have when it checked this run.
        self.checked_code: Mapping[str, str | None] = {}
        self.start = Start()
        self._open = contextlib.ExitStack()
        self._first: FirstWeights | None = None

    @console.surviving_closed_output()
    def run(self) -> None:
        """Run from set-up to the end, and record how it ended."""
        runner = self._runner
        self._open.close()
        runner.loggers, runner.folder, self.in_loop = {}, None, False
        runner._status.facts, self.given = {}, None
        try:
            runner.engine = build_engine(runner.get_engine())
            runner.on_experiment_start(runner)  # builds and checks everything, and calls `begin`
            if self.check_only:
                return
            if self.start.kind != "finished":
                self._run_loop()
            elif not self.stage.is_last:
                return
            else:
                early = " It was stopped early." if runner.need_early_stop else ""
                said = f"This run is finished, at step {runner.step}.{early}"
                say(f"{said} More steps or epochs extend it.")
            runner._after_run()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            runner.exception = error
            runner._status.note_failure(error)
            runner._run_event("on_exception")
        finally:
            self.start = replace(self.start, checkpoint={})
            runner._loop.close_loaders()
            if self.given:
                self.given.note_end()
            if not self.stays_open:
                self._open.close()

    @console.surviving_closed_output()
    def close(self, error: BaseException | None) -> None:
        """End a `with` block: save if an error left the loop, and give the loggers last.pt."""
        runner, self.stays_open = self._runner, False
        with self._open:
            if self.in_loop and runner.folder and not isinstance(error, RunError):
                self.in_loop = False
                runner._saver.save_after_error(is_whole=False)
            if runner.folder and runner.folder.last.exists():
                runner.log_artifact("checkpoint", path_to_artifact=runner.folder.last)

    # Starting.

    def guard_device(self, *parts: Any) -> None:
        """Until the run ends, keep code that asks for CUDA on the CPU, if there is no GPU."""
        self._open.enter_context(sources.device_guard(*self._runner.models.values(), *parts))

    def begin(self, logdir: Path | None, loggers: dict[str, Callable[..., Any]]) -> bool:
        """Decide the start, and open the folder and the loggers. Return whether the run goes on.

        This is the first point at which the run writes to disk, so all other input is checked
        before it.
        """
        runner, engine = self._runner, self._runner.engine
        folder = RunFolder(logdir) if logdir else None
        if self.check_only and (self.stage.number or (folder and folder.last.exists())):
            return False  # it will start from a checkpoint of its own
        runner.reset()
        runner._weights.frozen_at_start = runner.frozen_names()
        folder = None if self.check_only else folder
        with engine.failing_together():
            start = self._claim(folder) if engine.is_main_process else None
        self.start = start = engine.from_main(start)
        if start.kind == "finished" and not self.stage.is_last:
            return False
        self._load(start)
        if start.kind == "finished":
            # Its callbacks are never set up, and its models end with the weights that were scored.
            state.restore(runner, start.checkpoint | {"callbacks": {}}, start.path)
            state.load_models(runner, start.checkpoint, start.path)
        if start.kind == "finished" or self.check_only:
            return False
        if engine.is_main_process:
            self._open_folder(start)
            self._open.callback(runner.close_log)
            self._open.callback(runner.flush_log)
            runner._log.open(loggers, start.checkpoint["loggers"] if start.kind == "resume" else {})
            runner._status.update()
            source_changes.report_changes(runner, start.changed_files)
        return True

    def _claim(self, folder: RunFolder | None) -> Start:
        """Lock the folder and decide the start.

        Locking makes the folder. So a new run decides first, and a wrong `init_from` leaves none.
        """
        runner, is_new = self._runner, not (folder and folder.last.exists())
        start_if_new = self._decide(None) if is_new else None
        if folder and start_if_new and start_if_new.kind == "init_from":
            load_first_weights(runner, start_if_new)  # only to find out whether they fit
        if folder:
            self._open.enter_context(folder.claimed())
            runner.folder = folder
        if start_if_new and not (folder and folder.has_results):
            return start_if_new
        return self._decide(folder)

    def _decide(self, folder: RunFolder | None) -> Start:
        """Decide the start, and refuse it if the settings or the code are not the run's."""
        start = decide_start(self._runner, folder, self.stage)
        if start.kind == "finished" and not self.stage.is_last:
            return start
        if folder and self.given:
            check_same_settings(start, folder, self.given.settings)
        return source_changes.with_code(self._runner, start, self.stage, self.checked_code)

    def _load(self, start: Start) -> None:
        """Load the starting weights, and refuse a checkpoint whose data or optimisers differ."""
        runner = self._runner
        runner.started_from = start.path
        runner.settings.steps = runner.settings.steps and runner.settings.steps + start.steps_before
        facts = data_facts(runner, start.checkpoint if start.kind in ("resume", "finished") else {})
        runner._saver.facts = facts | source_changes.facts(runner, start)
        runner._saver.facts |= {"given": self.given.settings} if self.given else {}
        runner._saver.facts |= self.stage.facts(start.steps_before) | settle_padding(runner, start)
        if start.has_state:
            if runner._trains:
                state.check_optimizers(runner, start.checkpoint, start.path)
            state.preview(runner, start.checkpoint)
            state.load_models(runner, start.checkpoint, start.path)
        self._first = load_first_weights(runner, start) if start.kind == "init_from" else None

    def _open_folder(self, start: Start) -> None:
        runner, folder = self._runner, self._runner.folder
        if folder is not None:
            facts: dict[str, Any] = {"attempt": folder.record.get("attempt", 0) + 1}
            if start.path and start.kind != "resume":
                facts["origin"] = str(start.path.resolve())
            facts |= self._first.record() if self._first else {}
            adapted = sources.adaptations(sources.source_files(*runner.models.values()).values())
            facts |= {"code": adapted} if adapted else {}
            facts |= {"given": self.given.settings} if self.given else {}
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
        runner._status.begin()
        if stage := self.stage.name:
            say(f"Stage {stage}: steps {start.steps_before + 1} to {runner.settings.steps}.")
        if start.kind == "init_from":
            say(f"Starting from the weights in {start.path}.")
            if self._first:
                self._first.announce()
        elif start.kind == "fresh" and runner.settings.init:
            warn("`init` does nothing without init_from, so the model starts as initialised")
        elif start.has_state and not (stage and runner.step == start.steps_before):
            verb = "Resuming" if runner._trains else "Evaluating"
            say(f"{verb} from step {runner.step} ({start.path}).")
            if start.checkpoint.get("after_error"):
                warn("it was saved after an error in mid-step, so the run will not be exact")

    def _run_loop(self) -> None:
        runner, loop = self._runner, self._runner._loop
        batches = runner.total_steps and runner.total_steps * runner.settings.accumulate
        for loader in runner.loaders.values():  # before signals are deferred: it may take minutes
            if isinstance(loader, Stream):
                loader.prepare(runner.engine.device, batches)
        earlier = self.start.checkpoint.get("engine") if self.start.has_state else None
        speedups = runner._speedups(batches, earlier)
        # torchrun passes a Ctrl-C on to ranks that have had it already.
        loop.signals = Signals(impatient=runner.engine.num_processes == 1)
        with (
            loop.signals.caught(),
            deaths_noticed_between_steps(),
            runner.updater.guarding_optimizers(),
            speedups,
        ):
            self._start_callbacks()
            self.in_loop = runner._trains
            try:
                if runner._trains:
                    runner._recovery.begin(self.start.path if self.start.kind == "resume" else None)
                    runner._status.update(rollbacks=runner._recovery.rollbacks)
                    loop.train()
                else:
                    as_in_catalyst = self.start.kind == "fresh" and runner.settings.phase == "all"
                    loop.evaluate(runner.num_epochs if as_in_catalyst else 1)
            except Interrupted:
                self._obey_signal()
            except Exception:
                if self.in_loop and loop.left_whole:
                    self.in_loop = False
                    runner._saver.save_after_error(is_whole=True)
                raise
            self.in_loop = False
        runner._load_evaluation_weights()  # the models end as last.pt has them
        runner.extensions.call("after_run")
        runner._run_event("on_experiment_end")

    def _start_callbacks(self) -> None:
        runner, start = self._runner, self.start
        runner.extensions.call("on_experiment_start", runner)
        runner.extensions.call("before_run")
        state.part_states(runner)  # what cannot be saved fails now, not at the first checkpoint
        if start.has_state:
            state.restore(runner, start.checkpoint, start.path)
            runner.extensions.call("on_resume")
        else:
            rank = runner.engine.process_index
            rng.seed_all(rng.derive(runner.run_seed, rank) if rank else runner.run_seed)
        self.start = replace(start, checkpoint={})  # to free its memory

    # Ending.

    def record_end(self) -> None:
        """Mark the run as finished, or the stage if another one follows."""
        runner = self._runner
        if not runner._trains:
            return
        if runner.folder:
            self.stage.keep_checkpoints(runner.folder)
        runner._recovery.end()
        runner._status.update(status="finished" if self.stage.is_last else "running")

    def _obey_signal(self) -> None:
        runner = self._runner
        number = next(filter(None, runner.engine.from_all_ranks(runner._loop.signals.received)))
        if self.in_loop:
            runner._saver.save_before_leaving("a signal")
        self.in_loop = False
        raise exit_for(number)
