"""Puts a run's whole state into a checkpoint, and restores it. See docs/reference/formats.md."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from catalyst import dl

from compressai_runner.models.weights import state_dicts
from compressai_runner.store.checkpoint import FORMAT_VERSION, Checkpoint, storable, weights_in
from compressai_runner.store.checkpoint_format import stays_stopped
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.training.components import Components
from compressai_runner.training.feeds import Feeds
from compressai_runner.training.hooks import Extensions
from compressai_runner.training.meters import Meter, meter_totals, reduce_totals
from compressai_runner.training.run_weights import RunWeights
from compressai_runner.training.state import RunState


class _StockPatience:
    """Gives Catalyst's EarlyStoppingCallback the `state_dict` methods that it lacks."""

    def __init__(self, callback: Any) -> None:
        self._fields = vars(callback)

    def state_dict(self) -> dict[str, Any]:
        return {name: self._fields[name] for name in ("best_score", "num_no_improvement_epochs")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fields.update(state)

    def forget(self, loader: str) -> None:
        if self._fields["loader_key"] == loader:
            self._fields.update(best_score=None, num_no_improvement_epochs=0)


class Snapshots:
    """Gathers and restores a run's state. `others` are further objects with a state, by name."""

    def __init__(
        self,
        state: RunState,
        components: Components,
        extensions: Extensions,
        feeds: Feeds,
        weights: RunWeights,
        others: Mapping[str, object],
    ) -> None:
        self._state, self._components, self._extensions = state, components, extensions
        self._feeds, self._weights, self._others = feeds, weights, others

    def _stateful(self) -> dict[str, Mapping[Any, Any]]:
        """Return everything that has a `state_dict`, by its section in the checkpoint."""
        parts, criterion = self._components, self._components.criterion
        groups = {
            "optimizers": parts.optimizers,
            "schedulers": parts.schedulers,
            "criteria": criterion if isinstance(criterion, dict) else {"": criterion},
            "callbacks": {
                name: _StockPatience(each) if type(each) is dl.EarlyStoppingCallback else each
                for name, each in self._extensions.named.items()
            },
            "parts": {"updater": parts.updater, "task": parts.task, **self._others},
            "feeds": self._feeds.readers(),
        }
        return {
            section: {name: each for name, each in group.items() if hasattr(each, "state_dict")}
            for section, group in groups.items()
        }

    def part_states(self) -> dict[str, Any]:
        """Return the state dicts of the optimisers, callbacks and other parts, by section."""
        return {
            section: storable({name: each.state_dict() for name, each in group.items()}, section)
            for section, group in self._stateful().items()
        }

    def rank_state(self) -> dict[str, Any]:
        """Return the part of the state in which ranks differ."""
        meters = meter_totals(self._state.batch_meters)
        return {"rng": rng.get_state(self._components.engine.device), "meters": meters}

    def capture(self, ranks: list[dict[str, Any]], hparams: Any, with_hooks: bool) -> Checkpoint:
        """Gather the state for a checkpoint. `ranks` holds each rank's `rank_state`."""
        state, parts = self._state, self._components
        training = self._exported()
        with rng.preserved(parts.engine.device), self._weights.for_evaluation():
            exported = self._exported()
        checkpoint: Checkpoint = {
            "format_version": FORMAT_VERSION,
            "step": state.step,
            "epoch": state.epoch_step,
            "models": exported,
            "hparams": hparams,
        }
        counters, known = state.state_dict(), set(checkpoint)
        if with_hooks:
            self._extensions.call("on_checkpoint", checkpoint)
        checkpoint |= {key: storable(checkpoint[key], key) for key in checkpoint.keys() - known}
        return checkpoint | {
            "training_weights": {
                name: state_dicts.differing(own, exported[name]) for name, own in training.items()
            },
            "frozen": parts.frozen_names(),
            "frozen_at_start": self._weights.frozen_at_start,
            "seed": state.run_seed,
            "duration": state.duration,
            "stopped": state.need_early_stop,
            "counters": storable(counters, "metrics"),
            "rng": [rank["rng"] for rank in ranks],
            "meters": reduce_totals(rank["meters"] for rank in ranks),
            "optimizer_settings": {name: _settings(o) for name, o in parts.optimizers.items()},
            **self.part_states(),
        }

    def _exported(self) -> dict[str, state_dicts.Weights]:
        return {name: state_dicts.export_weights(m) for name, m in self._components.models.items()}

    def preview(self, checkpoint: Checkpoint) -> None:
        """Set the step, epoch and seed, for loggers and callbacks that start before `restore`."""
        self._state.step, self._state.epoch_step = checkpoint["step"], checkpoint["epoch"]
        self._state.run_seed = checkpoint["seed"]

    def restore(self, checkpoint: Checkpoint, source: Path | None) -> None:
        """Restore all the state. It comes after `before_run`, in which callbacks set theirs up."""
        state, parts, engine = self._state, self._components, self._components.engine
        self.preview(checkpoint)
        load_models(parts.models, checkpoint, source)
        for name, model in parts.models.items():
            state_dicts.overwrite(model, checkpoint["training_weights"].get(name, {}))
        # Restore only what code froze or unfroze in mid-run. `freeze` is a setting of each run.
        for key, parameter in parts.named_parameters().items():
            if (key in checkpoint["frozen"]) != (key in checkpoint["frozen_at_start"]):
                parameter.requires_grad_(key not in checkpoint["frozen"])
        self._load_parts(checkpoint, source)
        state.load_state_dict(storable(checkpoint["counters"], "counters"))
        if state.turn and state.turn[0] not in parts.loaders:
            state.turn = None
        state.need_early_stop, state.outputs = stays_stopped(checkpoint, state.duration), []
        totals = checkpoint["meters"] if engine.is_main_process else {}
        state.batch_meters = {name: Meter(True, *pair) for name, pair in totals.items()}
        if len(checkpoint["rng"]) == engine.num_processes:
            rng.set_state(checkpoint["rng"][engine.process_index], engine.device)
        else:
            rng.seed_all(rng.derive(state.run_seed, state.step, engine.process_index))

    def freeze_as_at_start(self) -> None:
        """Undo what code has frozen or unfrozen in mid-run."""
        for name, parameter in self._components.named_parameters().items():
            parameter.requires_grad_(name not in self._weights.frozen_at_start)

    def forget_scores(self, loader: str) -> None:
        """Have the callbacks that compare a loader's scores start afresh."""
        self._state.epoch_metrics.pop(loader, None)
        self._extensions.call("on_new_data", loader)
        for callback in self._stateful()["callbacks"].values():
            if isinstance(callback, _StockPatience):
                callback.forget(loader)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo whatever the block does to the state that a checkpoint holds."""
        models = [(m, state_dicts.snapshot(m)) for m in self._components.models.values()]
        parts = self.part_states()
        with rng.preserved(self._components.engine.device), self._state.unchanged():
            yield
        for model, before in models:
            state_dicts.overwrite(model, before)
        self._load_parts(parts, None)

    def _load_parts(self, states: Checkpoint, source: Path | None) -> None:
        for section, group in self._stateful().items():
            for name in filter(states[section].__contains__, group):
                try:
                    group[name].load_state_dict(storable(states[section][name], section))
                except (KeyError, ValueError, RuntimeError) as error:
                    message = f"{section}.{name} in {source} does not fit this run ({error})."
                    raise InputError(f"{message} Use init_from for weights alone.") from error


def load_models(models: Mapping[str, Any], checkpoint: Checkpoint, source: Path | None) -> None:
    """Load the exported weights alone. Models that the checkpoint lacks stay as they are."""
    for name, saved in saved_weights(list(models), checkpoint, source).items():
        state_dicts.load_weights(models[name], saved, str(source))


def saved_weights(names: list[str], checkpoint: Checkpoint, source: Path | None) -> dict[str, Any]:
    """Return the checkpoint's weights, by the name of the run's model that they are for."""
    states = weights_in(checkpoint, source)
    if len(states) == 1 and not states.keys() & names:
        states = {names[0]: next(iter(states.values()))}
    if not states.keys() & names:
        raise InputError(f"{source} has the models {list(states)}, not {names}.")
    return {name: saved for name, saved in states.items() if name in names}


def _settings(optimizer: Any) -> dict[str, str]:
    """Return the optimiser's type and constructor settings, which no scheduler changes."""
    settings = {k: str(v) for k, v in optimizer.defaults.items() if k != "fused"}
    return {"type": type(optimizer).__name__} | settings


def check_optimizers(
    optimizers: Mapping[str, Any], checkpoint: Checkpoint, source: Path | None
) -> None:
    """Refuse another type of optimiser, and warn of settings that loading its state replaces."""
    for name, optimizer in optimizers.items():
        now, key = _settings(optimizer), f"optimizers.{name}"
        then = checkpoint["optimizer_settings"].get(name, now)
        cure = "init_from takes the weights alone"
        if then["type"] != now["type"]:
            raise InputError(
                f"{source} has the state of {then['type']}, not {now['type']}; {cure}.", key
            )
        for setting in (s for s in now if then.get(s, now[s]) != now[s]):
            warn(
                f"{key}.{setting} stays {then[setting]} as in {source}, not {now[setting]}; {cure}"
            )
