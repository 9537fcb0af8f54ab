"""The training loop, which fires Catalyst's events in Catalyst's order.

Read it from the top: a run is epochs, an epoch gives each loader a turn, a training loader's turn
is steps, and a step is one batch or, with `accumulate`, several.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from catalyst import dl

from compressai_runner.config.schema import loader_kind
from compressai_runner.support import rng
from compressai_runner.support.console import say, warn
from compressai_runner.training import resumable_loader, state
from compressai_runner.training.batches import to_device
from compressai_runner.training.meters import Totals, mean, meter_totals, reduce_totals, to_floats
from compressai_runner.training.one_model import settle_ranks
from compressai_runner.training.resumable_loader import ResumableLoader
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.signals import Signals
from compressai_runner.training.watchdog import Diverged, Places
from compressai_runner.training.wrapping import called_through


class Interrupted(Exception):
    """Leaves the loop because of a signal, at a point where a checkpoint can be taken."""


class Loop:
    """Runs a runner's epochs, steps and batches. The counters stay on the runner, for callbacks."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.signals = Signals()
        self.reset()

    def reset(self) -> None:
        """Forget the loop's progress, including its place in each training loader."""
        #: While a training loader runs: its name, and the step that ends its turn under `steps`.
        self.turn: tuple[str, int] | None = None
        #: What the steps of this loader returned, if `train_end` or its like wants that.
        self.outputs: list[Any] = []
        self._resumables: dict[str, ResumableLoader] = {}
        self._step_is_open = False
        #: While a step's batches are drawn or run: where its loader stood before them.
        self._place_before_step: dict[str, Any] | None = None
        #: Whether an error has left the loop at a point where a checkpoint can be taken.
        self.left_whole = False
        self._saved_at, self._has_unsaved_steps = time.monotonic(), False

    def train(self) -> None:
        """Run epochs until the run is finished, and save a checkpoint after each."""
        runner = self._runner
        while runner.epoch_is_open or not runner.is_finished:
            try:
                self._train_epoch()
            except Diverged as found:
                runner._recovery.go_back(found)

    def evaluate(self, epochs: int) -> None:
        """Run every loader of a run that does not train. No checkpoint is written."""
        runner = self._runner
        self.turn, runner.need_early_stop = None, True
        for _ in range(epochs):
            runner.epoch_is_open = runner.step > 0  # a checkpoint's scores belong to its own epoch
            runner._run_event("on_epoch_start")
            self._run_epoch()

    def _train_epoch(self) -> None:
        runner = self._runner
        step, resumed = runner.step, runner.epoch_is_open
        self._start("on_epoch_start", again=resumed)
        self._run_epoch()
        runner.epoch_is_open = False
        stuck = runner.settings.steps is not None and runner.step == step and not resumed
        runner.need_early_stop = runner.engine.any_rank(runner.need_early_stop or stuck)
        runner._watchdog.check(at_end=runner.is_finished)  # a callback may have just stopped it
        runner._watchdog.check_weights()
        runner._recovery.end_epoch()
        self._checkpoint_if_due(always=True)

    def _run_epoch(self) -> None:
        runner = self._runner
        for name, loader in list(runner.loaders.items()):
            if not self._is_due(name, loader):
                continue
            if name.startswith("infer") and not (runner._watchdog.is_calm or runner.is_finished):
                say(f"{name} is left out in this epoch, since the loss may be diverging.")
                continue  # ruined weights may not code at all
            if name.startswith("infer") and runner._trains and runner.is_finished:
                runner._watchdog.check_weights()
            if name.startswith("infer") and self._has_unsaved_steps:
                self._checkpoint_if_due(always=True)  # so that a crash in coding loses no steps
            runner.loader_key, runner.loader = name, loader
            if name.startswith("train"):
                self._run_training_loader()
            else:
                self._run_held_out_loader()
            if runner._trains:
                runner._watchdog.check(at_end=runner.is_finished)
        runner._run_event("on_epoch_end")

    def _run_training_loader(self) -> None:
        runner, settings = self._runner, self._runner.settings
        self._start("on_loader_start", again=self.turn is not None)
        interval = settings.steps_per_epoch
        self.turn = self.turn or (runner.loader_key, (runner.step // interval + 1) * interval)
        last_step = min(self.turn[1], settings.steps) if settings.steps else math.inf
        if self.resumable(runner.loader_key).loader is not runner.loader:  # a callback replaced it
            self._resumables.pop(runner.loader_key).close()
        data = self.resumable(runner.loader_key)
        batches = self._on_device(
            self._drawn(data.endless() if settings.steps else data.one_pass())
        )
        with torch.enable_grad():
            while runner.step < last_step and not self._should_break():
                self._place_before_step = data.state_dict()
                if not (group := list(itertools.islice(batches, settings.accumulate))):
                    break
                self._run_step(group, ends_turn=runner.step + 1 == last_step)
                ends_pass = not settings.steps and data.position == resumable_loader.length(
                    data.loader
                )
                if not (self.outputs and (runner.step == last_step or ends_pass)):
                    self._checkpoint_if_due()  # not just before `train_end`, which needs them
        self._place_before_step = None
        runner._watchdog.check()
        with self._changing_nothing():
            settle_ranks(runner.engine, runner.models.values(), runner.named_parameters())
        self._end_loader()
        if not settings.steps:
            data.end_pass()
        self.turn = None

    def _run_step(self, batches: list[Any], ends_turn: bool) -> None:
        runner = self._runner
        runner._watchdog.probe.begin(batches[0], self._place_before_step)
        runner.step += 1
        self._step_is_open = True
        self._has_unsaved_steps = True
        runner.extensions.call("before_step")
        # Reading a metric waits for the GPU, so it is done only in the steps that are logged.
        is_logged = ends_turn or runner.step == 1 or runner.step % self._log_interval() == 0
        rates = self._learning_rates() if is_logged else {}
        logged = []
        for index, batch in enumerate(batches):
            runner.updater.start_batch(index, len(batches))
            self._run_batch(batch)
            logged += [to_floats(runner.batch_metrics)] if is_logged else []
        runner.updater.end_step()
        self._step_is_open, self._place_before_step = False, None
        runner._watchdog.note_step()
        if is_logged:
            totals = reduce_totals({k: (v, 1.0) for k, v in each.items()} for each in logged)
            runner.step_metrics = rates | self._means(totals)
            runner.log_metrics(runner.step_metrics, scope="batch")
        runner.extensions.call("after_step")  # in which `Schedule` steps a scheduler
        if is_logged:
            runner._watchdog.check()

    def _run_batch(self, batch: Any) -> None:
        runner, extensions = self._runner, self._runner.extensions
        runner.batch = extensions.pipe("input_proc", batch)
        runner._run_event("on_batch_start")
        wrapped = called_through(runner.updater.wrappers if runner.is_train_loader else {})
        with (
            extensions.around(runner.batch),
            runner.engine.autocast(runner.is_train_loader),
            wrapped,
        ):
            output = runner.handle_batch(batch=runner.batch)  # `train_step`, or its like
        runner.output = extensions.pipe("output_proc", output)
        if runner._overrides(f"{loader_kind(runner.loader_key)}_end"):
            self.outputs.append(runner.output)
        runner._run_event("on_batch_end")

    def _run_held_out_loader(self) -> None:
        runner, engine, samples = self._runner, self._runner.engine, 0
        name, place = runner.loader_key, (engine.process_index, engine.num_processes)
        batches = resumable_loader.held_out_batches(name, runner.loader, *place)
        with rng.preserved(engine.device), runner.evaluation_weights(), contextlib.closing(batches):
            rng.seed_all(rng.derive(runner.run_seed, name))
            runner._run_event("on_loader_start")
            engine.metric_weight = None  # ranks have unequal numbers of batches here
            with torch.no_grad(), self._changing_nothing():
                for batch in self._on_device(batches):
                    if self.signals.received or self._should_break():
                        break
                    self._run_batch(batch)
                    samples += runner.batch_size
                    runner.log_metrics(runner.batch_metrics, scope="batch")
            engine.metric_weight = float(samples)
            self._raise_if_signalled()  # the resumed run scores this loader from its start
            self._end_loader()
            engine.metric_weight = 1.0
        if runner._trains and name.startswith("valid"):
            runner._watchdog.note_validation()

    def _end_loader(self) -> None:
        runner = self._runner
        self._take_check_run_stop()
        # Fill in the metrics before `on_loader_end`, where callbacks run first and read them.
        runner.loader_metrics.update(runner._loader_scores())
        runner.loader_metrics.update(self._means(meter_totals(runner.batch_meters)))
        outputs, self.outputs, end = self.outputs, [], f"{loader_kind(runner.loader_key)}_end"
        returned = getattr(runner, end)(outputs) if outputs or not runner.is_train_loader else None
        if returned is not None and not isinstance(returned, Mapping):
            warn(f"{end} must return metrics by name, in a dict, or None. Its result is dropped")
        own = to_floats(returned) if isinstance(returned, Mapping) else {}
        runner.loader_metrics.update(self._mean_over_ranks(own, len(outputs)))
        runner._run_event("on_loader_end")
        runner.extensions.call("after_loader")
        runner.need_early_stop = runner.engine.any_rank(runner.need_early_stop)

    # Checkpoints and resuming.

    def _checkpoint_if_due(self, always: bool = False) -> None:
        """Stop if a signal came, else save if `checkpoint_minutes` have passed.

        Call it between steps.
        """
        runner = self._runner
        self._raise_if_signalled()
        minutes = (time.monotonic() - self._saved_at) / 60
        if always or runner.engine.any_rank(minutes >= runner.settings.checkpoint_minutes):
            runner._watchdog.check()
            if (always and runner.is_finished) or runner._recovery.may_replace_last:
                runner.save_checkpoint()
            self._saved_at, self._has_unsaved_steps = time.monotonic(), False

    def _raise_if_signalled(self) -> None:
        if self._runner.engine.any_rank(self.signals.received is not None):
            raise Interrupted

    @contextlib.contextmanager
    def _changing_nothing(self) -> Iterator[None]:
        """Run a block that leaves the state whole, so that a failure on any rank loses no step."""
        try:
            with self._runner.engine.failing_together():
                yield
        except Exception:
            self.undo_open_step()
            self.left_whole = True
            raise

    def _start(self, event: str, again: bool) -> None:
        """Fire a start event. With `again`, for a resume in mid-epoch, undo its effects on state.

        Callbacks need the event to set up their meters and bars, but the checkpoint already holds
        its other effects.
        """
        with state.unchanged(self._runner) if again else contextlib.nullcontext():
            self._runner._run_event(event)

    def resumable(self, name: str) -> ResumableLoader:
        """Return the reader of a training loader, which knows its place in the data."""
        if name not in self._resumables:
            runner, engine = self._runner, self._runner.engine
            place = runner.run_seed, engine.process_index, engine.num_processes
            self._resumables[name] = resumable_loader.make_resumable(
                name, runner.loaders[name], *place
            )
        return self._resumables[name]

    def undo_open_step(self) -> None:
        """After an error, go back to before the current step, unless it has moved the weights."""
        if self._place_before_step is not None and not self._runner.updater.in_mid_step:
            self._runner.step -= self._step_is_open
            self.resumable(self._runner.loader_key).load_state_dict(self._place_before_step)
            self._place_before_step = None

    def places(self) -> Places:
        """Return where each training loader stands."""
        names = [name for name in self._runner.loaders if name.startswith("train")]
        return {name: self.resumable(name).state_dict() for name in names}

    def pass_over(self, found: Diverged) -> int:
        """After a rollback, have the loaders leave out the batches that led to it. Count those."""
        runner = self._runner
        self.outputs, self._has_unsaved_steps = [], False
        count = (found.step - runner.step) * runner.settings.accumulate
        for name, place in found.places.items():
            suspects = None if runner.settings.steps else found.suspects.get(name)
            if found.suspects and name not in found.suspects and not runner.settings.steps:
                continue  # it had no part in the trouble
            fewer = self.resumable(name).pass_over(place, suspects)
            count = count if fewer is None else fewer
        return count

    def close_loaders(self) -> None:
        for loader in self._resumables.values():
            loader.close()

    # What runs, and what is logged.

    def _is_due(self, name: str, loader: Any) -> bool:
        """Return whether a loader is still to run in this epoch."""
        runner = self._runner
        if self.turn is not None:  # the run was resumed in the middle of this turn
            return name == self.turn[0]
        if name in runner.epoch_metrics:
            return False
        if name.startswith("train"):
            return runner.step < (runner.settings.steps or math.inf) and not runner.need_early_stop
        return runner.is_finished or runner.epoch_step % getattr(loader, "every", 1) == 0

    def _drawn(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the training batches, each once all ranks have theirs."""
        while True:
            with self._changing_nothing():
                drawn = list(itertools.islice(batches, 1))
            if not drawn:
                return
            yield drawn[0]

    def _on_device(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Move the batches to the device, and leave out those that `should_continue` skips."""
        extensions, hook = self._runner.extensions, "should_continue"
        for batch in batches:
            batch = to_device(batch, self._runner.engine.device)
            if not extensions.has(hook) or not self._any(extensions.call(hook, batch)):
                yield batch

    def _should_break(self) -> bool:
        runner = self._runner
        stop = self._take_check_run_stop() or (runner.need_early_stop and runner.is_train_loader)
        return self._any([stop, *runner.extensions.call("should_break")])

    def _take_check_run_stop(self) -> bool:
        """Clear the run's stop flag if Catalyst's `check=True` set it, to end one loader only."""
        runner = self._runner
        if found := runner.need_early_stop and runner.extensions.include(dl.CheckRunCallback):
            runner.need_early_stop = False
        return found

    def _any(self, votes: list[Any]) -> bool:
        """Return whether any vote is true. In training all ranks vote, to stay in step."""
        runner = self._runner
        return runner.engine.any_rank(any(votes)) if runner.is_train_loader else any(votes)

    def _log_interval(self) -> int:
        total, given = self._runner.total_steps or 0, self._runner.settings.log_every
        return given or (1 if total <= 1000 else 10 if total <= 20_000 else 100)

    def _means(self, totals: Totals) -> dict[str, float]:
        summed = reduce_totals(self._runner.engine.from_all_ranks(totals))
        return {name: mean(*pair) for name, pair in summed.items()}

    def _mean_over_ranks(self, metrics: dict[str, float], weight: int) -> dict[str, float]:
        if self._runner.engine.num_processes == 1:
            return metrics
        return self._means({k: (v * weight, weight) for k, v in metrics.items() if weight})

    def _learning_rates(self) -> dict[str, float]:
        """Return each optimiser's rate, and that of each of its `param_groups`."""
        rates = {}
        for name, optimizer in self._runner.optimizers.items():
            key, groups = "lr" if name == "net" else f"lr_{name}", optimizer.param_groups
            rates[key] = float(groups[0]["lr"])
            rates |= {f"{key}_{g['pattern']}": float(g["lr"]) for g in groups if "pattern" in g}
        return {key: rate * self._runner.updater.lr_factor for key, rate in rates.items()}
