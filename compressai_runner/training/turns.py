"""Runs a loader's turn, batch by batch, and fires Catalyst's events in Catalyst's order."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from catalyst import dl

from compressai_runner.config.schema import loader_kind
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.training.batches import to_device
from compressai_runner.training.components import Components
from compressai_runner.training.feeds import Feeds
from compressai_runner.training.hooks import Events
from compressai_runner.training.meters import Totals, mean, meter_totals, reduce_totals, to_floats
from compressai_runner.training.one_model import settle_ranks
from compressai_runner.training.resumable_loader import held_out_batches, length
from compressai_runner.training.run_weights import RunWeights
from compressai_runner.training.signals import Interrupted, Signals
from compressai_runner.training.state import RunState
from compressai_runner.training.wrapping import called_through


class Turns:
    """Does the work between two pauses of the `Loop`: a training step, or a held-out loader."""

    def __init__(
        self,
        state: RunState,
        components: Components,
        events: Events,
        feeds: Feeds,
        weights: RunWeights,
        signals: Signals,
    ) -> None:
        self._state, self._components, self._engine = state, components, components.engine
        self._events, self._extensions = events, events.extensions
        self._feeds, self._weights, self._signals = feeds, weights, signals
        #: Whether an error has come at a point where a checkpoint can be taken.
        self.left_whole = False
        self._last_step: float = math.inf
        #: The rates and each batch's metrics, in a step that is logged.
        self._to_log: tuple[dict[str, float], list[Totals]] | None = None

    def due(self) -> Iterator[tuple[str, Any]]:
        """Yield the loaders that are still to run in this epoch, each when its turn has come."""
        state = self._state
        for name, loader in list(self._components.loaders.items()):
            if state.turn is not None:  # the run was resumed in the middle of this turn
                is_due = name == state.turn[0]
            elif name in state.epoch_metrics:
                is_due = False
            elif name.startswith("train"):
                has_steps_left = state.step < (state.settings.steps or math.inf)
                is_due = has_steps_left and not state.need_early_stop
            else:
                is_due = state.is_finished or state.epoch_step % getattr(loader, "every", 1) == 0
            if is_due:
                yield name, loader

    def obey_signals(self) -> None:
        """Raise `Interrupted` on all ranks if a signal has reached one."""
        if self._engine.any_rank(self._signals.received is not None):
            raise Interrupted

    # A training loader.

    def draw_steps(self) -> Iterator[list[Any]]:
        """Yield each step's batches, on the device, until the turn ends."""
        state, settings = self._state, self._state.settings
        if state.turn is None:
            interval = settings.steps_per_epoch
            state.turn = state.loader_key, (state.step // interval + 1) * interval
        self._last_step = min(state.turn[1], settings.steps) if settings.steps else math.inf
        reader = self._feeds.current()
        source = reader.endless() if settings.steps else reader.one_pass()
        batches = self._on_device(self._drawn_together(source))
        while state.step < self._last_step and not self._should_break():
            self._feeds.open_step()
            if not (group := list(itertools.islice(batches, settings.accumulate))):
                break
            yield group
        self._feeds.close_step()

    def take_step(self, batches: list[Any], after_batch: Callable[[], None]) -> None:
        """Run one optimiser step on these batches."""
        state, updater = self._state, self._components.updater
        state.step += 1
        self._extensions.call("before_step")
        # Reading a metric waits for the GPU, so it is done only in the steps that are logged.
        is_logged = state.step in (1, self._last_step) or state.step % self._log_interval() == 0
        self._to_log = (self._learning_rates(), []) if is_logged else None
        for index, batch in enumerate(batches):
            updater.start_batch(index, len(batches))
            self._run_batch(batch)
            after_batch()
            if self._to_log:
                metrics = to_floats(state.batch_metrics)
                self._to_log[1].append({name: (value, 1.0) for name, value in metrics.items()})
        updater.end_step()
        self._feeds.close_step()

    def end_step(self) -> bool:
        """Log the step if that is due, and call `after_step`. Return whether it was logged."""
        if self._to_log:
            rates, batches = self._to_log
            self._state.step_metrics = rates | self._means(reduce_totals(batches))
            self._events.log_metrics(self._state.step_metrics, "batch")
        self._extensions.call("after_step")  # in which `Schedule` steps a scheduler
        return self._to_log is not None

    @property
    def must_end_first(self) -> bool:
        """Whether `train_end` comes next, and needs outputs that a checkpoint would not hold."""
        state = self._state
        if not state.outputs:
            return False
        if state.settings.steps:
            return state.step == self._last_step
        reader = self._feeds.reader(state.loader_key)
        return reader.position == length(reader.loader)

    def end_training(self) -> None:
        """End a training loader's turn."""
        state, parts = self._state, self._components
        with self._changing_nothing():
            settle_ranks(self._engine, parts.models.values(), parts.named_parameters())
        self._end_loader()
        if not state.settings.steps:
            self._feeds.reader(state.loader_key).end_pass()
        state.turn = None

    def _drawn_together(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the training batches, each once all ranks have theirs."""
        while True:
            with self._changing_nothing():
                drawn = list(itertools.islice(batches, 1))
            if not drawn:
                return
            yield drawn[0]

    def _log_interval(self) -> int:
        total, given = self._state.total_steps or 0, self._state.settings.log_every
        return given or (1 if total <= 1000 else 10 if total <= 20_000 else 100)

    def _learning_rates(self) -> dict[str, float]:
        """Return each optimiser's rate, and that of each of its `param_groups`."""
        rates = {}
        for name, optimizer in self._components.optimizers.items():
            key, groups = "lr" if name == "net" else f"lr_{name}", optimizer.param_groups
            rates[key] = float(groups[0]["lr"])
            rates |= {f"{key}_{g['pattern']}": float(g["lr"]) for g in groups if "pattern" in g}
        return {key: rate * self._components.updater.lr_factor for key, rate in rates.items()}

    # A held-out loader.

    def score(self, name: str, loader: Any) -> None:
        """Run a held-out loader whole, on borrowed weights and a random state of its own."""
        state, engine, samples = self._state, self._engine, 0
        state.loader_key, state.loader = name, loader
        batches = held_out_batches(name, loader, engine.process_index, engine.num_processes)
        with (
            rng.preserved(engine.device),
            self._weights.for_evaluation(),
            contextlib.closing(batches),
        ):
            rng.seed_all(rng.derive(state.run_seed, name))
            self._events.fire("on_loader_start")
            engine.metric_weight = None  # ranks have unequal numbers of batches here
            with torch.no_grad(), self._changing_nothing():
                for batch in self._on_device(batches):
                    if self._signals.received or self._should_break():
                        break
                    self._run_batch(batch)
                    samples += state.batch_size
                    self._events.log_metrics(state.batch_metrics, "batch")
            engine.metric_weight = float(samples)
            self.obey_signals()  # the resumed run scores this loader from its start
            self._end_loader()
            engine.metric_weight = 1.0

    # Either kind.

    def _run_batch(self, batch: Any) -> None:
        state, extensions = self._state, self._extensions
        state.batch = extensions.pipe("input_proc", batch)
        self._events.fire("on_batch_start")
        with (
            extensions.around(state.batch),
            self._engine.autocast(state.is_train_loader),
            called_through(self._components.updater.wrappers if state.is_train_loader else {}),
        ):
            output = self._events.handle_batch(state.batch)  # `train_step`, or its like
        state.output = extensions.pipe("output_proc", output)
        if f"{loader_kind(state.loader_key)}_end" in self._components.overridden:
            state.outputs.append(state.output)
        self._events.fire("on_batch_end")

    def _end_loader(self) -> None:
        state = self._state
        self._take_check_run_stop()
        # Fill in the metrics before `on_loader_end`, where callbacks run first and read them.
        state.loader_metrics.update(self._events.score_loader())
        state.loader_metrics.update(self._means(meter_totals(state.batch_meters)))
        outputs, state.outputs = state.outputs, []
        state.loader_metrics.update(self._metrics_of_outputs(outputs))
        self._events.fire("on_loader_end")
        self._extensions.call("after_loader")
        state.need_early_stop = self._engine.any_rank(state.need_early_stop)

    def _metrics_of_outputs(self, outputs: list[Any]) -> dict[str, float]:
        """Return what the runner's `train_end`, or its like, makes of the loader's outputs."""
        method, returned = f"{loader_kind(self._state.loader_key)}_end", None
        if outputs or not self._state.is_train_loader:
            returned = self._events.handle_outputs(method, outputs)
        if returned is not None and not isinstance(returned, Mapping):
            warn(f"{method} must return metrics by name, in a dict, or None. Its result is dropped")
        own, count = to_floats(returned) if isinstance(returned, Mapping) else {}, len(outputs)
        if self._engine.num_processes == 1:
            return own
        return self._means({name: (value * count, count) for name, value in own.items() if count})

    @contextlib.contextmanager
    def _changing_nothing(self) -> Iterator[None]:
        """Run a block that leaves the state whole, so that a failure on any rank loses no step."""
        try:
            with self._engine.failing_together():
                yield
        except Exception:
            self._feeds.undo_open_step()
            self.left_whole = True
            raise

    def _on_device(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Move the batches to the device, and leave out those that `should_continue` skips."""
        extensions, hook = self._extensions, "should_continue"
        for batch in batches:
            batch = to_device(batch, self._engine.device)
            if not extensions.has(hook) or not self._any(extensions.call(hook, batch)):
                yield batch

    def _should_break(self) -> bool:
        state = self._state
        stop = self._take_check_run_stop() or (state.need_early_stop and state.is_train_loader)
        return self._any([stop, *self._extensions.call("should_break")])

    def _take_check_run_stop(self) -> bool:
        """Clear the run's stop flag if Catalyst's `check=True` set it, to end one loader only."""
        if found := self._state.need_early_stop and self._extensions.include(dl.CheckRunCallback):
            self._state.need_early_stop = False
        return found

    def _any(self, votes: list[Any]) -> bool:
        """Return whether any vote is true. In training all ranks vote, to stay in step."""
        return self._engine.any_rank(any(votes)) if self._state.is_train_loader else any(votes)

    def _means(self, totals: Totals) -> dict[str, float]:
        summed = reduce_totals(self._engine.from_all_ranks(totals))
        return {name: mean(*pair) for name, pair in summed.items()}
