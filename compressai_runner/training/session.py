"""Manages a run around its loop: claims the folder, starts, opens the loggers, saves and closes."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.data.streams.stream import Stream
from compressai_runner.store.checkpoint import write_checkpoint
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import console, rng
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, RunError, describe, is_out_of_memory
from compressai_runner.support.files import duplicate
from compressai_runner.training import state
from compressai_runner.training.engine import build_engine
from compressai_runner.training.first_weights import FirstWeights, load_first_weights
from compressai_runner.training.loop import Interrupted
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.signals import Signals, exit_for
from compressai_runner.training.stage import Stage
from compressai_runner.training.start import Start, decide_start
from compressai_runner.user_code import sources

_TRAINING_ADVICE = (
    "Lower the training loader's batch_size and raise `accumulate` by the same factor, lower its "
    "crop, or set engine.precision=bf16."
)
_HELD_OUT_ADVICE = (
    "Give validation loaders a crop, or use smaller images: inference codes them whole."
)


class Session:
    """The runner's part that starts, saves and ends a run, and holds its folder and loggers."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.stage = Stage()
        #: Whether only to check the run and any weights to start from, and write nothing.
        self.check_only = False
        #: Whether the training loop has begun, and has not yet ended cleanly.
        self.in_loop = False
        #: Whether the folder and the loggers stay open after the run, as in a `with` block.
        self.stays_open = False
        self.start = Start()
        self._open = contextlib.ExitStack()
        self._fingerprints: dict[str, str] = {}
        self._first: FirstWeights | None = None

    def run(self) -> None:
        """Run from set-up to the end, and record how it ended."""
        runner = self._runner
        self._open.close()
        runner.loggers, runner.folder, self.in_loop = {}, None, False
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
            self._record_failure(error)
            runner._run_event("on_exception")
        finally:
            self.start = replace(self.start, checkpoint={})
            runner._loop.close_loaders()
            if not self.stays_open:
                self._open.close()

    def close(self, error: BaseException | None) -> None:
        """End a `with` block. If an error other than `RunError` left the loop, save first."""
        self.stays_open = False
        with self._open:
            if self.in_loop and self._runner.folder and not isinstance(error, RunError):
                self.in_loop = False
                self._runner._loop.undo_open_step()
                try:
                    self._write([state.rank_state(self._runner)], after_error=True)
                except Exception as failure:
                    warn(f"no checkpoint could be saved after the error: {describe(failure)}")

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
        return True

    def _claim(self, folder: RunFolder | None) -> Start:
        """Lock the folder and decide the start.

        Locking makes the folder. So a new run decides first, and a wrong `init_from` leaves none.
        """
        runner, is_new = self._runner, not (folder and folder.last.exists())
        start_if_new = decide_start(runner, None, self.stage) if is_new else None
        if folder and start_if_new and start_if_new.kind == "init_from":
            load_first_weights(runner, start_if_new)  # only to find out whether they fit
        if folder:
            self._open.enter_context(folder.claimed())
            runner.folder = folder
        if start_if_new and not (folder and folder.has_results):
            return start_if_new
        return decide_start(runner, folder, self.stage)

    def _load(self, start: Start) -> None:
        """Load the starting weights, and refuse a checkpoint whose data or optimisers differ."""
        runner = self._runner
        runner.started_from = start.path
        runner.settings.steps = runner.settings.steps and runner.settings.steps + start.steps_before
        self._fingerprints = {
            name: loader.fingerprint()
            for name, loader in runner.loaders.items()
            if hasattr(loader, "fingerprint") and not name.startswith("infer")
        }
        for name, now in self._fingerprints.items() if start.kind in ("resume", "finished") else ():
            if (then := start.checkpoint["data"].get(name, now)) != now:
                raise InputError(
                    f"these are other images than the run had (then: {then}; now: {now}). "
                    "Restore them, or go on under another name with load_from.",
                    f"loaders.{name}.path",
                )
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
            status = "running" if runner._trains else folder.record.get("status", "finished")
            folder.note(status=status, **facts)
            self._open.enter_context(console.copied_to(folder.path / "train.log"))
            for line in sources.described(adapted):  # which was printed as the code was imported
                console.record(line)
            for path in start.damaged:
                warn(f"{path} is damaged; falling back to an earlier checkpoint")
                path.replace(path.with_suffix(".damaged"))
            if start.path and start.damaged:
                duplicate(start.path, folder.last)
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
        with loop.signals.caught(), runner.updater.guarding_optimizers(), speedups:
            self._start_callbacks()
            self.in_loop = runner._trains
            try:
                if runner._trains:
                    loop.train()
                else:
                    as_in_catalyst = self.start.kind == "fresh" and runner.settings.phase == "all"
                    loop.evaluate(runner.num_epochs if as_in_catalyst else 1)
            except Interrupted:
                self._obey_signal()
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

    # Saving and ending.

    def save(self) -> None:
        """Write `last.pt`. Every rank calls this, and the main one writes."""
        if self._runner._logdir is not None:
            self._write(self._runner.engine.from_all_ranks(state.rank_state(self._runner)))

    def _write(self, ranks: list[dict[str, Any]], **facts: Any) -> None:
        runner, folder = self._runner, self._runner.folder
        if folder is None:
            return
        runner.flush_log()
        facts |= {"loggers": runner._log.state_dict(), "data": self._fingerprints}
        checkpoint, speedups = state.capture(runner, ranks), runner._speedup_record()
        checkpoint |= facts | self.stage.facts(self.start.steps_before) | speedups
        write_checkpoint(folder.last, checkpoint, keep_as=folder.previous)
        runner.extensions.call("after_checkpoint", folder.last)
        stage = {"stage": self.stage.name} if self.stage.name else {}
        folder.note(step=runner.step, epoch=runner.epoch_step, **stage, **speedups)

    def record_end(self) -> None:
        """Mark the run as finished in its folder, or the stage if another one follows."""
        if (folder := self._runner.folder) and self._runner._trains:
            self.stage.keep_checkpoints(folder)
            folder.note(status="finished" if self.stage.is_last else "running")

    def _obey_signal(self) -> None:
        runner = self._runner
        number = next(filter(None, runner.engine.from_all_ranks(runner._loop.signals.received)))
        if self.in_loop and runner._logdir is not None:
            runner.save_checkpoint()
            runner.engine.any_rank(False)  # torchrun ends all ranks as soon as one has left
            say(f"Stopped by a signal, and saved at step {runner.step}. Run it again to go on.")
        self.in_loop = False
        raise exit_for(number)

    def _record_failure(self, error: BaseException) -> None:
        runner, failed = self._runner, isinstance(error, Exception)
        if is_out_of_memory(error):
            in_training = runner.is_train_loader or runner.loader_key is None
            warn(f"out of memory. {_TRAINING_ADVICE if in_training else _HELD_OUT_ADVICE}")
        if runner.folder and runner.folder.record.get("status") == "running":
            with contextlib.suppress(OSError):
                runner.folder.note(status="failed" if failed else "interrupted")
                if failed:
                    console.record(f"failed: {describe(error)}")
