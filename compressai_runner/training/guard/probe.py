"""Scores a run's weights on the same few training samples, from its first step to its last.

With no noise between the readings, a single one tells ruined weights, and needs no validation.
"""

import contextlib
import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from compressai_runner.curves.of_runs.ruin import FACTOR, Reading, is_ruined, reading_of
from compressai_runner.data.streams.stream import ShuffledStream
from compressai_runner.models.restoring import restored
from compressai_runner.models.weights.state_dicts import trained_digest
from compressai_runner.support import rng
from compressai_runner.tasks.task import Task
from compressai_runner.training.batches import cloned, to_device
from compressai_runner.training.components import Components
from compressai_runner.training.meters import to_floats
from compressai_runner.training.resumable_loader import make_resumable
from compressai_runner.training.run_weights import RunWeights
from compressai_runner.training.state import RunState

#: So many that they are not all flat, whatever the size of a batch.
_SAMPLES = 8
#: The best epoch is the luckiest of many, so the last may be further from it than the start.
_FACTOR_OF_BEST = 2.0


class Probe:
    """Compares the weights with those that the run began with, and with its best epoch's."""

    def __init__(self, state: RunState, components: Components, weights: RunWeights) -> None:
        self._run, self._components, self._weights = state, components, weights
        self.reset(None)

    def reset(self, factor: float | None) -> None:
        """Forget the samples and their scores. `factor` replaces the usual ones."""
        self._factor = factor
        self._batch: Any = None
        #: At a run's end, the readings so far, by step and weights.
        self._last_readings: dict[tuple[Any, ...], Reading] = {}
        #: Where the samples are from, the `first` and `best` scores, and the step `last_good`.
        self.state: dict[str, Any] = {}

    @property
    def last_good(self) -> int:
        """The last step at which the weights were not found ruined."""
        return self.state.get("last_good", self._run.step)

    def begin(self, batch: Any, place: Mapping[str, Any] | None) -> None:
        """Score the weights before the first step, whose `batch` was drawn at `place`."""
        is_stream = isinstance(self._run.loader, ShuffledStream)
        # Another loader's batch is a rank's share, which changes with their number.
        ranks = 1 if is_stream else self._components.engine.num_processes
        if self.state.get("ranks") == ranks:
            return
        self.state = {"ranks": ranks, "loader": self._run.loader_key, "place": place}
        self._batch = None if is_stream else cloned(self._excerpt(batch))
        score = self._score()
        self.state |= {"first": score, "best": score, "last_good": self._run.step}

    def judge(self) -> str | None:
        """Score the weights, and say how they are ruined if they are."""
        if not self.state:
            return None
        now, best = self._score(), self.state["best"]
        others = [(self.state["first"], FACTOR)]
        # Early stopping picks by other images, on which a later epoch may have done worse.
        if "restored_step" not in self._run.epoch_metrics["_epoch_"]:
            others.append((best, _FACTOR_OF_BEST))
        for then, factor in others:
            if found := _ruin(now, then, self._factor or factor):
                return found
        if self._run.is_finished:
            # An average hides a late ruin of the weights that a longer run would go on from.
            live = self._score(as_evaluated=False) | {"objective": None}
            if found := _ruin(live, best, self._factor or FACTOR):
                return found
        is_best = not _are_comparable(now, best) or not best["reading"] < now["reading"]
        if is_best or not best["reading"]:
            self.state["best"] = now
        self.state["last_good"] = self._run.step
        return None

    def _score(self, as_evaluated: bool = True) -> dict[str, Any]:
        parts = self._components
        nans = [p.isnan().any() for p in parts.named_parameters().values() if not is_lazy(p)]
        has_nan = bool(nans) and bool(torch.stack(nans).any())
        score = {"step": self._run.step, "has_nan": has_nan, "reading": [], "objective": None}
        if parts.task is not None and parts.has_all_weights:
            score["reading"] = self._reading(parts.task, as_evaluated)
            if parts.has_built_in_step:
                score["objective"] = parts.task.objective_id()
        return parts.engine.from_main(score)

    def _reading(self, task: Task, as_evaluated: bool) -> Reading:
        """Compute the loss as validation does, and leave no trace."""
        engine, models = self._components.engine, self._components.models.values()
        with (
            rng.preserved(engine.device),
            self._weights.for_evaluation() if as_evaluated else contextlib.nullcontext(),
            restored([task, *models]),
            torch.no_grad(),
            engine.autocast(False),
            # A user's step or hook may give the task other batches, or the model only train.
            contextlib.suppress(Exception),
        ):
            if self._batch is None:
                self._batch = self._draw()
            rng.seed_all(rng.derive(self._run.run_seed, "probe"))
            for model in models:
                model.eval()
            if not self._run.is_finished:
                return self._read(task)
            # The end is judged before and after coding, with two sets of weights that may be equal.
            key = self._run.step, task.objective_id(), *map(trained_digest, models)
            if key not in self._last_readings:
                self._last_readings[key] = self._read(task)
            return self._last_readings[key]
        return []

    def _read(self, task: Task) -> Reading:
        return reading_of(to_floats(task.loss(cloned(self._batch))))

    def _draw(self) -> Any:
        """Draw a stream's samples or, after a resume, another loader's first batch again."""
        engine, name, seed = self._components.engine, self.state["loader"], self._run.run_seed
        if isinstance(loader := self._components.loaders[name], ShuffledStream):
            crops = (self._excerpt(loader.sample(seed, n)[None]) for n in range(_SAMPLES))
            batch = torch.cat([loader.medium.samples.to_float(crop) for crop in crops])
        else:
            ranks = engine.process_index, engine.num_processes
            data = make_resumable(name, copy.copy(loader), seed, *ranks)
            data.load_state_dict(self.state["place"])
            with contextlib.closing(data):
                batch = self._excerpt(next(data.endless()))
        return to_device(batch, engine.device)

    def _excerpt(self, batch: Any) -> Any:
        task = self._components.task
        return batch if task is None else task.excerpt(batch)


def _are_comparable(now: Mapping[str, Any], then: Mapping[str, Any]) -> bool:
    return now["objective"] is not None and now["objective"] == then["objective"]


def _ruin(now: Mapping[str, Any], then: Mapping[str, Any], factor: float) -> str | None:
    if now["has_nan"] and not then["has_nan"]:
        return f"a weight is NaN after step {now['step']}"
    new, old = now["reading"], then["reading"]
    if not (new and old and math.isfinite(old[0])):
        return None
    rise = f"from {old[0]:.4g} at step {then['step']} to {new[0]:.4g} at step {now['step']}"
    found = is_ruined(new, old, factor, _are_comparable(now, then))
    return f"the loss on the same training samples rose {rise}" if found else None
