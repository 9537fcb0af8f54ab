"""The training loop, with Catalyst's events in Catalyst's order."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
from catalyst import dl
from catalyst.core.misc import callback_isinstance
from catalyst.utils.misc import maybe_recursive_call

from compressai_runner.models.updating import update_tables
from compressai_runner.support import rng
from compressai_runner.support.errors import RunError
from compressai_runner.training.batches import batch_size, to_device
from compressai_runner.training.context import Context
from compressai_runner.training.meters import Totals, mean, reduce_totals, to_floats, totals_of
from compressai_runner.training.resumable_loader import (
    ResumableLoader,
    held_out_batches,
    length,
    make_resumable,
)
from compressai_runner.training.signals import Signals

MAX_SKIPPED_IN_A_ROW = 50


class Interrupted(Exception):
    """Unwinds the loop from a point where its state is whole, because of a signal."""


class Loop(Context):
    def __init__(self, model: Any = None, engine: Any = None) -> None:
        super().__init__(model, engine)
        self.signals = Signals()
        self.feeds: dict[str, ResumableLoader] = {}
        #: What `handle_batch` returned for the current batch.
        self.output: Any = None
        #: The seed in use, which is drawn at random if the user gave none.
        self.run_seed = 0
        self.epoch_is_open = False
        self.step_is_open = False
        #: Where the training data stood before the step that is open, to go back to on an error.
        self.place_before_step: dict[str, Any] = {}
        #: While a training loader runs: its name, and the step that ends its turn under `steps`.
        self.turn: tuple[str, int] | None = None
        self._outputs: list[Any] = []
        self._saved_at = time.monotonic()
        self._has_unsaved_steps = False

    # What subclasses provide.

    def handle_batch(self, batch: Any) -> Any:
        return getattr(self, f"{self._kind}_step")(batch)

    def train_end(self, outputs: list[Any]) -> None:
        """Override it to get all that `train_step` returned. Otherwise nothing is kept."""

    def valid_end(self, outputs: list[Any]) -> None:
        """As `train_end`."""

    def infer_end(self, outputs: list[Any]) -> None:
        """As `train_end`."""

    def save_checkpoint(self) -> None:
        raise NotImplementedError

    def _rejoin(self) -> None:
        """Called after the start events of an epoch or a turn, which a resumed run sees again."""

    # The loop.

    def _run_experiment(self) -> None:
        while self.epoch_is_open or not self.is_finished:
            step, resumed = self.step, self.epoch_is_open
            self._run_event("on_epoch_start")
            self._run_epoch()
            self._run_event("on_epoch_end")
            self.epoch_is_open = False
            stuck = self.settings.steps is not None and self.step == step and not resumed
            self.need_early_stop = self.engine.any_rank(self.need_early_stop or stuck)
            self._save_point(due=True)

    def _run_epoch(self) -> None:
        if self.turn is None:
            self._rejoin()
        for name, loader in list(self.loaders.items()):
            resumed_past = self.turn is not None and self.turn[0] != name
            if name in self.epoch_metrics or resumed_past or not self._is_due(name, loader):
                continue
            if name.startswith("infer") and self._has_unsaved_steps:
                self._save_point(due=True)  # a faulty coder, or too large an image, costs no steps
            self.loader_key, self.loader = name, loader
            if name.startswith("train"):
                self._run_training_loader()
            else:
                self._run_held_out_loader()

    def _run_training_loader(self) -> None:
        self._run_event("on_loader_start")
        self._rejoin()
        interval = self.settings.steps_per_epoch
        self.turn = self.turn or (self.loader_key, (self.step // interval + 1) * interval)
        last_step = min(self.turn[1], self.settings.steps) if self.settings.steps else math.inf
        feed = self._feed()
        batches = self._admitted(feed.endless() if self.settings.steps else feed.one_pass())
        with torch.enable_grad():
            while self.step < last_step and not self._should_break():
                self.place_before_step = feed.state_dict()
                if not (group := list(itertools.islice(batches, self.settings.accumulate))):
                    break
                self._run_step(group, ends_turn=self.step + 1 == last_step)
                self._save_point(due=False)
        self._check_skips()
        self.engine.copy_from_main(b for model in self.models.values() for b in model.buffers())
        self._end_loader()
        if not self.settings.steps:
            feed.end_pass()
        self.turn = None

    def _run_step(self, group: list[Any], ends_turn: bool) -> None:
        self.step += 1
        self.step_is_open = self._has_unsaved_steps = True
        self.extensions.call("before_step")
        is_logged = ends_turn or self.step == 1 or self.step % self._log_interval == 0
        rates = self._learning_rates() if is_logged else {}
        logged = []
        for index, batch in enumerate(group):
            self.updater.start_batch(index, len(group))
            self._run_batch(batch)
            logged += [to_floats(self.batch_metrics)] if is_logged else []
        self.updater.end_step()
        self.step_is_open = False
        if is_logged:
            totals = reduce_totals({k: (v, 1.0) for k, v in each.items()} for each in logged)
            self.step_metrics = rates | self._means(totals)
            self.log_metrics(self.step_metrics, scope="batch")
            self._check_skips()
        self.extensions.call("after_step")

    def _run_held_out_loader(self) -> None:
        engine = self.engine
        batches = held_out_batches(
            self.loader_key, self.loader, engine.process_index, engine.num_processes
        )
        with rng.preserved(engine.device), self.evaluation_weights(), contextlib.closing(batches):
            rng.seed_all(rng.derive(self.run_seed, self.loader_key))
            self._run_event("on_loader_start")
            engine.metric_weight = None  # ranks have unequal numbers of batches here
            with torch.no_grad():
                for batch in self._admitted(batches):
                    if self.signals.received or self._should_break():
                        break
                    self._run_batch(batch)
                    self.log_metrics(self.batch_metrics, scope="batch")
            engine.metric_weight = float(self._samples_on_this_rank)
            if engine.any_rank(self.signals.received is not None):
                raise Interrupted  # the resumed run scores this loader from its start
            self._end_loader()
            engine.metric_weight = 1.0

    def _run_batch(self, batch: Any) -> None:
        self.batch = self.extensions.pipe("input_proc", batch)
        self._run_event("on_batch_start")
        with self.extensions.around(self.batch), self.engine.autocast(self.is_train_loader):
            output = self.handle_batch(batch=self.batch)
        self.output = self.extensions.pipe("output_proc", output)
        if self.overrides(f"{self._kind}_end", Loop):
            self._outputs.append(self.output)
        self._run_event("on_batch_end")

    def _end_loader(self) -> None:
        self._take_check_run_stop()
        # Before the event, in which callbacks come first and would find no metrics.
        self.loader_metrics.update(self._means(self.meter_totals()))
        getattr(self, f"{self._kind}_end")(self._outputs)
        self._outputs = []
        self._run_event("on_loader_end")
        self.extensions.call("after_loader")
        self.need_early_stop = self.engine.any_rank(self.need_early_stop)

    def _save_point(self, due: bool) -> None:
        """Here the state is whole: save it if it is time, and obey a signal."""
        if self.engine.any_rank(self.signals.received is not None):
            raise Interrupted
        minutes = (time.monotonic() - self._saved_at) / 60
        if due or self.engine.any_rank(minutes >= self.settings.checkpoint_minutes):
            # Weights that keep giving NaN must not take the place of the last good ones.
            if (due and self.is_finished) or int(self.updater.skipped_in_a_row) < 2:
                self.save_checkpoint()
            self._saved_at, self._has_unsaved_steps = time.monotonic(), False

    # Catalyst's events. Its own versions reseed, and need a sized DataLoader.

    def _run_event(self, event: str) -> None:
        if event.endswith("_start"):
            getattr(self, event)(self)
        self.extensions.call(event, self)
        if not event.endswith("_start"):
            getattr(self, event)(self)

    def on_epoch_start(self, runner: Any) -> None:
        self.epoch_step += not self.epoch_is_open
        self.epoch_is_open = True
        self.epoch_metrics = {"_epoch_": {"epoch": self.epoch_step}}

    def on_loader_start(self, runner: Any) -> None:
        self.is_train_loader = self.loader_key.startswith("train")
        self.is_valid_loader = self.loader_key.startswith("valid")
        self.is_infer_loader = self.loader_key.startswith("infer")
        self.loader_batch_size = getattr(self.loader, "batch_size", None) or 0
        self.loader_batch_len = length(self.loader) or 0
        self.loader_sample_len = length(getattr(self.loader, "dataset", None)) or 0
        self.loader_batch_step = self.loader_sample_step = self._samples_on_this_rank = 0
        self.loader_metrics = {}
        self.batch_meters, self._outputs = {}, []
        maybe_recursive_call(self.model, "train", mode=self.is_train_loader)
        for model in self.models.values() if self.is_infer_loader else ():
            update_tables(model)

    def on_batch_start(self, runner: Any) -> None:
        self.batch_size = batch_size(self.batch)
        self.batch_step += 1
        self.loader_batch_step += 1
        self.sample_step += self.batch_size * self.engine.num_processes
        self.loader_sample_step += self.batch_size * self.engine.num_processes
        self._samples_on_this_rank += self.batch_size
        self.batch_metrics = {}

    def on_batch_end(self, runner: Any) -> None:
        """Catalyst logs here, which would wait for the device at every batch."""

    def on_loader_end(self, runner: Any) -> None:
        self.log_metrics(self.loader_metrics, scope="loader")
        self.epoch_metrics[self.loader_key] = to_floats(self.loader_metrics)

    def on_epoch_end(self, runner: Any) -> None:
        if skipped := int(self.updater.skipped):
            self.epoch_metrics["_epoch_"]["skipped_steps"] = skipped
        super().on_epoch_end(runner)

    # Its small questions.

    @property
    def is_finished(self) -> bool:
        """During an epoch: whether it is the last one."""
        if self.settings.steps:
            return self.need_early_stop or self.step >= self.settings.steps
        return self.need_early_stop or self.epoch_step >= self.num_epochs

    @property
    def _kind(self) -> str:
        return self.loader_key[:5]

    @property
    def _log_interval(self) -> int:
        total = self.total_steps or 0
        return self.settings.log_every or (1 if total <= 1000 else 10 if total <= 20_000 else 100)

    def overrides(self, method: str, base: type) -> bool:
        return getattr(type(self), method) is not getattr(base, method)

    def has_callback(self, *kinds: type) -> bool:
        return any(callback_isinstance(each, kinds) for each in self.callbacks.values())

    def meter_totals(self) -> Totals:
        return {name: totals_of(meter) for name, meter in self.batch_meters.items()}

    def _means(self, totals: Totals) -> dict[str, float]:
        summed = reduce_totals(self.engine.from_all_ranks(totals))
        return {name: mean(*pair) for name, pair in summed.items()}

    def _learning_rates(self) -> dict[str, float]:
        rates = {name: float(o.param_groups[0]["lr"]) for name, o in self.optimizers.items()}
        return {"lr" if name == "net" else f"lr_{name}": rate for name, rate in rates.items()}

    def _is_due(self, name: str, loader: Any) -> bool:
        if name.startswith("train"):
            out_of_steps = self.step >= (self.settings.steps or math.inf)
            return self.turn is not None or not (out_of_steps or self.need_early_stop)
        return self.is_finished or self.epoch_step % getattr(loader, "every", 1) == 0

    def feed_for(self, name: str) -> ResumableLoader:
        if name not in self.feeds:
            place = self.engine.process_index, self.engine.num_processes
            self.feeds[name] = make_resumable(name, self.loaders[name], self.run_seed, *place)
        return self.feeds[name]

    def _feed(self) -> ResumableLoader:
        feed = self.feed_for(self.loader_key)
        if feed.loader is not self.loader:  # a callback has put another in its place
            self.feeds.pop(self.loader_key).close()
        return self.feed_for(self.loader_key)

    def _admitted(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            batch = to_device(batch, self.engine.device)
            hook = "should_continue"
            if not self.extensions.has(hook) or not self._agree(self.extensions.call(hook, batch)):
                yield batch

    def _should_break(self) -> bool:
        stop = self._take_check_run_stop() or (self.need_early_stop and self.is_train_loader)
        return self._agree([stop, *self.extensions.call("should_break")])

    def _take_check_run_stop(self) -> bool:
        """Catalyst's `check=True` raises the run's flag when it means the current loader only."""
        if meant := self.need_early_stop and self.has_callback(dl.CheckRunCallback):
            self.need_early_stop = False
        return meant

    def _agree(self, votes: list[Any]) -> bool:
        return self.engine.any_rank(any(votes)) if self.is_train_loader else any(votes)

    def _check_skips(self) -> None:
        if (count := int(self.updater.skipped_in_a_row)) >= MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"the loss or a gradient was NaN or infinite in {count} steps in a row, up to step "
                f"{self.step}. The checkpoints from before are intact. Go on under another name "
                "with init_from, and a lower learning rate or engine.precision=fp32."
            )
