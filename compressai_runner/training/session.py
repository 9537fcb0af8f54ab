"""A run's life: claim the folder, resume, open the loggers, loop, save, close."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressai_runner.data.streams.stream import Stream
from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.store.checkpoint import read_checkpoint, write_checkpoint
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support import console, rng
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError, RunError, describe, is_out_of_memory
from compressai_runner.support.files import duplicate
from compressai_runner.training import state
from compressai_runner.training.loop import Interrupted, Loop
from compressai_runner.training.signals import Signals, exit_for
from compressai_runner.training.start import Start, outside_start, own_start

_MEMORY_ADVICE = {
    True: "Lower the training loader's batch_size and raise `accumulate` by the same factor, "
    "lower its crop, or set engine.precision=bf16.",
    False: "Give validation loaders a crop, or use smaller images: inference codes them whole.",
}


class Session(Loop):
    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model, engine)
        self.exception: BaseException | None = None
        self._open = contextlib.ExitStack()  # the folder's lock and the loggers
        self._in_with_block = False
        self._in_loop = False
        self._start: Start | None = None
        self._must_rejoin = False
        self._nothing_to_do = False
        self._logger_states: dict[str, Any] = {}
        self._data: dict[str, str] = {}

    def __enter__(self) -> Any:
        """Loggers stay open until the block ends, and an error in the loop saves a checkpoint."""
        self._in_with_block = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._in_with_block = False
        with self._open:
            if self._in_loop and self.folder and not isinstance(error, RunError):
                self._save_after_error()

    def run(self) -> Any:
        self._open.close()
        self.loggers, self.folder, self._in_loop = {}, None, False
        try:
            self._run()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            self.exception = error
            self._note_end(error)
            self._run_event("on_exception")
        finally:
            for feed in self.feeds.values():
                feed.close()
            if not self._in_with_block:
                self._open.close()
        return self

    def _run_local(self, local_rank: int = -1, world_size: int = 1) -> None:
        # torchrun passes a Ctrl-C on to ranks that have had it already.
        self.signals = Signals(impatient=self.engine.num_processes == 1)
        self.on_experiment_start(self)
        if self._nothing_to_do and (self._stage.only_checked or not self._stage.is_last):
            return
        if self._nothing_to_do:
            early = " It was stopped early." if self.need_early_stop else ""
            say(
                f"This run is finished, at step {self.step}.{early} More steps or epochs extend it."
            )
            self._settle()
            return
        self._prepare_data()  # before signals are put off: it may take minutes
        with contextlib.ExitStack() as running:
            running.enter_context(self.signals.caught())
            running.enter_context(self.updater.guarding_optimizers())
            running.enter_context(self._arithmetic())
            self._start_extensions()
            self._in_loop = self._trains
            try:
                self._run_experiment() if self._trains else self._evaluate_only()
            except Interrupted:
                self._obey_signal()
            self._in_loop = False
        self._take_evaluation_weights()  # the models end as last.pt has them
        self.extensions.call("after_run")
        self._run_event("on_experiment_end")
        self._settle()

    def _prepare_data(self) -> None:
        for loader in self.loaders.values():
            if isinstance(loader, Stream):
                loader.prepare(self.engine.device, self._total_batches)

    @property
    def _total_batches(self) -> int | None:
        """Of the whole run or stage, if that is known."""
        return self.total_steps and self.total_steps * self.settings.accumulate

    def _arithmetic(self) -> contextlib.AbstractContextManager[None]:
        """How the models' layers compute while the run lasts."""
        halved = self.models.values() if self.engine.half_type else ()
        return float32_entropy_models(halved, self.engine.device.type)

    def _step_facts(self) -> dict[str, Any]:
        """What the checkpoint and run.json say about how the step computes."""
        return {}

    def _settle(self) -> None:
        """Leave things as the caller expects them, whether the run ended now or long ago."""
        if self._load_best_on_end and self._logdir:
            best = self.folder.best if self.folder and self.folder.best.exists() else None
            if found := self.engine.from_main(best and (read_checkpoint(best), best)):
                state.load_models(self, *found)

    def on_experiment_end(self, runner: Any) -> None:
        if self.folder and self._trains:
            self._stage.keep_checkpoints(self.folder)
            self.folder.note(status="finished" if self._stage.is_last else "running")
        self.flush_log()

    @property
    def _trains(self) -> bool:
        """Whether this is a run with epochs and checkpoints, or only scores the weights."""
        return any(name.startswith("train") for name in self.loaders)

    def reset(self) -> None:
        """Forget all progress, as at the start of a new run. The weights stay."""
        self.step = self.epoch_step = self.batch_step = self.sample_step = 0
        self.epoch_is_open = self.step_is_open = self.need_early_stop = False
        self._has_unsaved_steps = False
        self.turn = self.loader_key = self.exception = None
        self.feeds, self.epoch_metrics, self.experiment_metrics = {}, {}, {}
        self.memo.clear()
        self.extensions.call("on_reset")

    # Starting.

    def _begin(self, logdir: Path | None, loggers: dict[str, Callable[..., Any]]) -> None:
        """All input has been checked, so the run may leave its first trace."""
        self._nothing_to_do = self._stage.only_checked
        if self._nothing_to_do:
            return
        self.reset()
        self.frozen_at_start = self.frozen_names()
        self._logger_states, self._logged_hparams = {}, {}
        self._data = {
            name: loader.fingerprint()
            for name, loader in self.loaders.items()
            if hasattr(loader, "fingerprint") and not name.startswith("infer")
        }
        with self.engine.failing_together():
            start = self._claim(logdir) if self.engine.is_main_process else None
        if (start := self.engine.from_main(start)) and start.kind == "own":
            if self._stage.is_past(start.checkpoint):
                self._nothing_to_do = True
                return
            self._stage, checkpoint = self._stage.entered(start.checkpoint)
            start = replace(start, checkpoint=checkpoint)
            self.settings.steps = self.settings.steps and self.settings.steps + self._stage.start
        self._start = start
        self.started_from = start and start.path
        if start is not None:
            self._load(start)
        self._must_rejoin = self.epoch_is_open and self._trains
        self._nothing_to_do = self._trains and self.is_finished and not self.epoch_is_open
        if self._nothing_to_do and start and start.kind == "state":
            message = f"{start.path} is at step {self.step} already. Raise steps or epochs."
            raise InputError(message, "resume" if self._resume else "load_from")
        self._nothing_to_do &= start is not None and start.closed
        if start and self._nothing_to_do:
            state.load_models(self, start.checkpoint, start.path)
        elif self.engine.is_main_process:
            self._open_folder()
            self._open_loggers(loggers)

    def _claim(self, logdir: Path | None) -> Start | None:
        if logdir is None:
            return outside_start(self.settings, self._resume)
        folder = RunFolder(logdir)
        # Read first, so that a wrong path leaves no folder behind.
        outside = None if folder.last.exists() else outside_start(self.settings, self._resume)
        self._open.enter_context(folder.claimed())
        self.folder = folder
        return own_start(folder, self._resume, self._trains) or outside

    def _load(self, start: Start) -> None:
        if start.kind == "weights":
            state.load_models(self, start.checkpoint, start.path)
            return
        for name, now in self._data.items() if start.kind == "own" else ():
            if (then := start.checkpoint["data"].get(name, now)) != now:
                raise InputError(
                    f"these are other images than the run had (then: {then}; now: {now}). "
                    "Restore them, or go on under another name with load_from.",
                    f"loaders.{name}.path",
                )
        if self._trains:
            state.check_optimizers(self, start.checkpoint, start.path)
        state.restore(self, start.checkpoint, start.path, started=False)
        if start.kind == "own":
            self._logger_states = start.checkpoint["loggers"]

    def _open_folder(self) -> None:
        start, folder = self._start, self.folder
        if folder is not None:
            facts: dict[str, Any] = {"attempt": folder.record.get("attempt", 0) + 1}
            if start and start.kind != "own":
                facts["origin"] = str(start.path.resolve())
            status = "running" if self._trains else folder.record.get("status", "finished")
            folder.note(status=status, **facts)
            self._open.enter_context(console.copied_to(folder.path / "train.log"))
            for path in start.damaged if start else ():
                warn(f"{path} is damaged; falling back to an earlier checkpoint")
                path.replace(path.with_suffix(".damaged"))
            if start and start.damaged:
                duplicate(start.path, folder.last)
        if stage := self._stage.name:
            say(f"Stage {stage}: steps {self._stage.start + 1} to {self.settings.steps}.")
        if start and start.kind == "weights":
            say(f"Starting from the weights in {start.path}.")
        elif start and not (stage and self.step == self._stage.start):
            verb = "Resuming" if self._trains else "Evaluating"
            say(f"{verb} from step {self.step} ({start.path}).")
            if start.checkpoint.get("after_error"):
                warn("it was saved after an error in mid-step, so the run will not be exact")

    def _open_loggers(self, builders: dict[str, Callable[..., Any]]) -> None:
        self._open.callback(self._close_loggers)
        for name, build in builders.items():
            try:
                self.loggers[name] = build(logdir=self.folder and str(self.folder.path))
            except Exception as error:
                warn(f"logger '{name}' cannot start, and the run goes on: {describe(error)}")
                continue
            if not self._trains:  # scoring only adds rows
                continue
            # Without a saved state, its own fresh one: that clears the rows of a killed start.
            if saved := self._logger_states.get(name) or self._tell(name, "state_dict"):
                self._tell(name, "load_state_dict", saved)
        self.log_hparams(self.hparams)

    def _close_loggers(self) -> None:
        self.flush_log()
        self.close_log()

    def _start_extensions(self) -> None:
        self.extensions.call("on_experiment_start", self)
        self.extensions.call("before_run")
        state.part_states(self)  # what cannot be saved fails now, not at the first checkpoint
        if self._start and self._start.kind != "weights":
            state.restore(self, self._start.checkpoint, self._start.path)
            self.extensions.call("on_resume")
        else:
            rank = self.engine.process_index
            rng.seed_all(rng.derive(self.run_seed, rank) if rank else self.run_seed)
        if not self._must_rejoin:
            self._start = None  # a whole checkpoint, in memory

    def _rejoin(self) -> None:
        # Start events have fired a second time. Loading once more undoes whatever they changed.
        if self._must_rejoin and self._start:
            state.restore(self, self._start.checkpoint, self._start.path)
            self._must_rejoin, self._start = False, None

    def _evaluate_only(self) -> None:
        """Every loader runs, and no checkpoint is written."""
        self.turn, self.need_early_stop = None, True
        as_in_catalyst = self.started_from is None and self.settings.phase == "all"
        for _ in range(self.num_epochs if as_in_catalyst else 1):
            self.epoch_is_open = self.step > 0  # a checkpoint's scores belong to its own epoch
            self._run_event("on_epoch_start")
            self._run_epoch()
            self._run_event("on_epoch_end")

    # Saving and ending.

    def save_checkpoint(self) -> None:
        """Write `last.pt`. The loop does this; under torchrun every rank must call it."""
        if self._logdir is not None:
            self._save(self.engine.from_all_ranks(state.rank_state(self)))

    def _save(self, ranks: list[dict[str, Any]], **facts: Any) -> None:
        if self.folder is None:
            return
        self.flush_log()
        states = {name: self._tell(name, "state_dict") for name in self.loggers}
        self._logger_states |= {name: saved for name, saved in states.items() if saved}
        checkpoint = state.capture(self, ranks)
        checkpoint |= {"loggers": self._logger_states, "data": self._data, **facts}
        step_facts = self._step_facts()
        checkpoint |= self._stage.facts() | step_facts
        write_checkpoint(self.folder.last, checkpoint, keep_as=self.folder.previous)
        self.extensions.call("after_checkpoint", self.folder.last)
        stage = {"stage": self._stage.name} if self._stage.name else {}
        self.folder.note(step=self.step, epoch=self.epoch_step, **stage, **step_facts)

    def _obey_signal(self) -> None:
        number = next(filter(None, self.engine.from_all_ranks(self.signals.received)))
        if self._in_loop and self._logdir is not None:
            self.save_checkpoint()
            self.engine.any_rank(False)  # torchrun ends all ranks as soon as one has left
            say(f"Stopped by a signal, and saved at step {self.step}. Run it again to go on.")
        self._in_loop = False
        raise exit_for(number)

    def _save_after_error(self) -> None:
        self._in_loop = False
        if self.step_is_open and not self.updater.in_mid_step:
            self.step -= 1
            self.feeds[self.loader_key].load_state_dict(self.place_before_step)
        try:
            self._save([state.rank_state(self)], after_error=True)
        except Exception as error:
            warn(f"no checkpoint could be saved after the error: {describe(error)}")

    def _note_end(self, error: BaseException) -> None:
        if is_out_of_memory(error):
            warn(
                f"out of memory. {_MEMORY_ADVICE[self.is_train_loader or self.loader_key is None]}"
            )
        if self.folder and self.folder.record.get("status") == "running":
            failed = isinstance(error, Exception)
            with contextlib.suppress(OSError):
                self.folder.note(status="failed" if failed else "interrupted")
                if failed:
                    console.record(f"failed: {describe(error)}")
