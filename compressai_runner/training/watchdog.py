"""Collects each step's loss without waiting for the device, and raises `Diverged` if it blew up."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from compressai_runner.config.schema import DivergenceConfig
from compressai_runner.curves.of_runs.ruin import reading_of
from compressai_runner.support.console import warn
from compressai_runner.training.divergence import WATCHED, History
from compressai_runner.training.meters import is_scalar, to_floats
from compressai_runner.training.probe import Probe
from compressai_runner.training.runner_type import Runner

#: A checkpoint is trusted once this many steps after it were good, since a blow-up has a run-up.
_STEPS_OF_PROOF = 10
#: The default patience. Skipped steps do no harm, and fp16 starts with some, so they get more.
_PATIENCE, _PATIENCE_IF_SKIPPED = 20, 50
_VALIDATION_PATIENCE = 2
#: A run cannot wait at its end, so there this many bad steps are enough, or one bad validation.
_PATIENCE_AT_THE_END = 5

Places = dict[str, dict[str, Any]]


@dataclass
class Diverged(Exception):
    """Leaves the loop, for the run to go back to a healthy checkpoint."""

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
    """The runner's part that judges the loss. All ranks call it alike, and find the same."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.reset(DivergenceConfig(), may_go_back=False)

    def reset(self, config: DivergenceConfig, may_go_back: bool) -> None:
        """Forget the history. Unless `may_go_back`, a loss that is finite only gives a warning."""
        self._config, self._may_go_back = config, may_go_back
        self._histories: dict[str, History] = defaultdict(History)
        self._unread: list[tuple[int, str, Places, dict[str, Any]]] = []
        #: Where each training loader stood after the first bad step of its present trouble.
        self._onsets: Places = {}
        self._found: Diverged | None = None
        self.probe = Probe(self._runner, config.factor)

    @property
    def is_calm(self) -> bool:
        """Whether no loader's latest readings are in doubt."""
        return not any(history.excess for history in self._histories.values())

    def note_step(self) -> None:
        """Keep copies of the step's metrics where they are, until `read`."""
        runner, names = self._runner, WATCHED if self._watches_loss else ()
        metrics = {n: value for n in names if is_scalar(value := runner.batch_metrics.get(n))}
        metrics["skipped"] = runner.updater.skipped_in_a_row
        copies = {n: v.detach().clone() if isinstance(v, Tensor) else v for n, v in metrics.items()}
        self._unread.append((runner.step, runner.loader_key, runner._loop.places(), copies))

    def note_validation(self) -> None:
        """Judge the validation loader that has just run."""
        runner, name = self._runner, self._runner.loader_key
        reading = runner.engine.from_main(reading_of(runner.epoch_metrics.get(name, {})))
        if self._watches_loss and reading:
            self._histories[name].add_validation(runner.step, reading, self._config.factor)
            self._judge(name, runner.step, runner._loop.places())

    def forget(self, loader: str) -> None:
        """Forget a loader's readings, which those to come cannot be compared with."""
        self._histories.pop(loader, None)

    def read(self) -> None:
        """Judge the steps that were noted. It waits for the device, and all ranks must call it."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        flat = {f"{step} {n}": v for step, _, _, copies in unread for n, v in copies.items()}
        ranks = self._runner.engine.from_all_ranks(to_floats(flat))
        for step, loader, places, _ in unread:
            keys = {name: f"{step} {name}" for name in (*WATCHED, "skipped")}
            known = {name: key for name, key in keys.items() if all(key in each for each in ranks)}
            means = {n: sum(each[key] for each in ranks) / len(ranks) for n, key in known.items()}
            self._add_step(history := self._histories[loader], step, means)
            if history.onset == step:
                self._onsets[loader] = places[loader]
            self._judge(loader, step, places)

    def check(self, at_end: bool = False) -> None:
        """Read, and raise `Diverged` if the run has. `at_end` says that no step will follow."""
        self.read()
        for name, history in list(self._histories.items()) if at_end else ():
            if history.excess and history.last_good:
                self._judge(name, self._runner.step, self._runner._loop.places(), at_end)
        if self._found:
            raise self._found

    def check_weights(self) -> None:
        """Judge the weights after an epoch's steps. Raise `Diverged` if the run would end ruined.

        Before its end they may be worse for a while, as under a high learning rate.
        """
        runner, reason = self._runner, self.probe.judge()
        if reason and runner.is_finished and self._config.rollback:
            places = runner._loop.places()
            raise Diverged(runner.step, reason, self.probe.state["last_good"], places, {})
        if reason and runner.is_finished:
            self._warn(reason)

    @property
    def _watches_loss(self) -> bool:
        return self._config.factor is not None or self._runner._watches_loss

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
        usual = _PATIENCE_IF_SKIPPED if self._histories[loader].is_stuck else _PATIENCE
        if at_end:
            return _PATIENCE_AT_THE_END
        return self._config.patience or usual

    def _judge(self, loader: str, step: int, places: Places, at_end: bool = False) -> None:
        history, trains = self._histories[loader], loader.startswith("train")
        if self._found or history.excess < self._patience(loader, at_end):
            return
        reason = history.describe(loader, step)
        if self._may_go_back or (trains and history.is_stuck and not at_end):
            until = history.onset - 1 - _STEPS_OF_PROOF if trains else history.last_good
            suspects = {loader: self._suspects(loader, step)} if trains else {}
            self._found = Diverged(step, reason, until, places, suspects)
            return
        del self._histories[loader]
        self._warn(reason)

    def _warn(self, reason: str) -> None:
        if self._runner.engine.is_main_process:
            why = "it has no logdir" if self._config.rollback else "divergence.rollback is false"
            warn(f"{reason}. The run goes on from there, since {why}")

    def _suspects(self, loader: str, step: int) -> list[int]:
        place, per_step = self._onsets[loader], self._runner.settings.accumulate
        first = place["position"] - (1 + _STEPS_OF_PROOF) * per_step
        end = place["position"] + (step - self._histories[loader].onset) * per_step
        return [place["passes"], first, end]

    def state_dict(self) -> dict[str, Any]:
        histories = {name: asdict(history) for name, history in self._histories.items()}
        found = self._found and asdict(self._found)
        state = {"histories": histories, "onsets": self._onsets, "found": found}
        return state | {"probe": self.probe.state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = {name: History(**fields) for name, fields in state["histories"].items()}
        self._histories, self._unread = defaultdict(History, saved), []
        self._onsets, self.probe.state = state.get("onsets", {}), state.get("probe", {})
        self._found = state["found"] and Diverged(**state["found"])
