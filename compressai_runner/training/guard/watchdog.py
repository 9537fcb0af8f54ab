"""Collects each step's loss without waiting for the device, and finds out if it has blown up."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from compressai_runner.config.schema import DivergenceConfig
from compressai_runner.curves.of_runs.ruin import reading_of
from compressai_runner.support.console import warn
from compressai_runner.training.components import Components
from compressai_runner.training.feeds import Feeds, Places
from compressai_runner.training.guard.history import WATCHED, History
from compressai_runner.training.guard.probe import Probe
from compressai_runner.training.meters import is_scalar, to_floats
from compressai_runner.training.state import RunState

#: A checkpoint is trusted once this many steps after it were good, since a blow-up has a run-up.
_STEPS_OF_PROOF = 10
#: The default patience. Skipped steps do no harm, and fp16 starts with some, so they get more.
_PATIENCE, _PATIENCE_IF_SKIPPED = 20, 50
_VALIDATION_PATIENCE = 2
#: A run cannot wait at its end, so there this many bad steps are enough, or one bad validation.
_PATIENCE_AT_THE_END = 5


@dataclass
class Divergence:
    """What the watchdog has found."""

    step: int
    reason: str
    #: The last step whose checkpoint can be trusted.
    healthy_until: int
    #: Where each training loader stood after `step`.
    places: Places
    #: For the training loader in trouble, the batches around the onset: their pass, the first of
    #: them, and the one after the last.
    suspects: dict[str, list[int]]


class Watchdog:
    """Judges the losses by each loader's `History`, and the weights by the `Probe`."""

    def __init__(self, state: RunState, components: Components, feeds: Feeds, probe: Probe) -> None:
        self._state, self._components, self._feeds, self._probe = state, components, feeds, probe
        self.reset(DivergenceConfig(), may_go_back=False)

    def reset(self, config: DivergenceConfig, may_go_back: bool) -> None:
        """Forget the history. Unless `may_go_back`, a loss that is finite only gives a warning."""
        self._config, self._may_go_back = config, may_go_back
        self.histories: dict[str, History] = defaultdict(History)
        self._batches: list[dict[str, Any]] = []
        self._unread: list[tuple[int, str, Places, dict[str, Any]]] = []
        #: Where each training loader stood after the first bad step of its present trouble.
        self._onsets: Places = {}
        self._found: Divergence | None = None
        self._probe.reset(config.factor)

    def note_batch(self) -> None:
        """Keep copies of a training batch's metrics where they are, until `read`."""
        names = WATCHED if self._watches_loss else ()
        metrics = {n: value for n in names if is_scalar(value := self._state.batch_metrics.get(n))}
        self._batches.append({name: _copy(value) for name, value in metrics.items()})

    def note_step(self) -> None:
        """Keep the means over the step's batches."""
        batches, self._batches = self._batches, []
        means = batches[-1]
        if len(batches) > 1:
            shared = [name for name in means if all(name in each for each in batches)]
            means = {name: sum(each[name] for each in batches) / len(batches) for name in shared}
        means["skipped"] = _copy(self._components.updater.skipped_in_a_row)
        self._unread.append((self._state.step, self._state.loader_key, self._feeds.places(), means))

    def note_validation(self) -> None:
        """Judge the validation loader that has just run."""
        state, name = self._state, self._state.loader_key
        reading = self._components.engine.from_main(reading_of(state.epoch_metrics.get(name, {})))
        if self._watches_loss and reading:
            self.histories[name].add_validation(state.step, reading, self._config.factor)
            self._judge(name, state.step, self._feeds.places())

    def read(self) -> None:
        """Judge the steps that were noted. It waits for the device, and all ranks must call it."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        flat = {f"{step} {n}": v for step, _, _, copies in unread for n, v in copies.items()}
        ranks = self._components.engine.from_all_ranks(to_floats(flat))
        for step, loader, places, _ in unread:
            keys = {name: f"{step} {name}" for name in (*WATCHED, "skipped")}
            known = {name: key for name, key in keys.items() if all(key in each for each in ranks)}
            means = {n: sum(each[key] for each in ranks) / len(ranks) for n, key in known.items()}
            self._add_step(history := self.histories[loader], step, means)
            if history.onset == step:
                self._onsets[loader] = places[loader]
            self._judge(loader, step, places)

    def judge_losses(self, at_end: bool) -> Divergence | None:
        """Read, and return what was found. `at_end` says that no step will follow."""
        self.read()
        # fp16 starts with skipped steps, and a short run may have no others.
        may_lack_steps = self._components.engine.grad_scaler.is_enabled()
        for name, history in list(self.histories.items()):
            if at_end and history.excess and (history.last_good or not may_lack_steps):
                self._judge(name, self._state.step, self._feeds.places(), at_end)
        return self._found

    def judge_weights(self) -> Divergence | None:
        """Judge the weights after an epoch's steps, and say so if the run would end ruined.

        Before its end they may be worse for a while, as under a high learning rate.
        """
        reason = self._probe.judge()
        if not reason or not self._state.is_finished:
            return None
        if not self._config.rollback:
            self._warn(reason)
            return None
        return Divergence(self._state.step, reason, self._probe.last_good, self._feeds.places(), {})

    @property
    def _watches_loss(self) -> bool:
        """Whether a finite loss is judged. That of a user's pipeline may be meant to rise."""
        return self._config.factor is not None or self._components.task is not None

    def _add_step(self, history: History, step: int, metrics: Mapping[str, float]) -> None:
        if metrics["skipped"]:
            history.add_skipped(step)
        elif reading := reading_of(metrics):
            history.add_step(step, reading, self._config.factor)
        else:
            history.add_unjudged(step)

    def _patience(self, loader: str, at_end: bool) -> int:
        if not loader.startswith("train"):
            return 1 if at_end else _VALIDATION_PATIENCE
        usual = _PATIENCE_IF_SKIPPED if self.histories[loader].is_stuck else _PATIENCE
        if at_end:
            return _PATIENCE_AT_THE_END
        return self._config.patience or usual

    def _judge(self, loader: str, step: int, places: Places, at_end: bool = False) -> None:
        history, trains = self.histories[loader], loader.startswith("train")
        if self._found or history.excess < self._patience(loader, at_end):
            return
        reason = history.describe(loader, step)
        if self._may_go_back or (trains and history.is_stuck and not at_end):
            until = history.onset - 1 - _STEPS_OF_PROOF if trains else history.last_good
            suspects = {loader: self._suspects(loader, step)} if trains else {}
            self._found = Divergence(step, reason, until, places, suspects)
            return
        del self.histories[loader]
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if self._components.engine.is_main_process:
            why = "it has no logdir" if self._config.rollback else "divergence.rollback is false"
            warn(f"{reason}. The run goes on from there, since {why}")

    def _suspects(self, loader: str, step: int) -> list[int]:
        place, per_step = self._onsets[loader], self._state.settings.accumulate
        first = place["position"] - (1 + _STEPS_OF_PROOF) * per_step
        end = place["position"] + (step - self.histories[loader].onset) * per_step
        return [place["passes"], first, end]

    def state_dict(self) -> dict[str, Any]:
        histories = {name: asdict(history) for name, history in self.histories.items()}
        found = self._found and asdict(self._found)
        state = {"histories": histories, "onsets": self._onsets, "found": found}
        return state | {"probe": self._probe.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {name: History(**fields) for name, fields in state["histories"].items()}
        self.histories, self._unread = defaultdict(History, saved), []
        self._onsets, self._probe.state = state.get("onsets", {}), state.get("probe", {})
        self._found = state["found"] and Divergence(**state["found"])


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value
