"""Puts a run's whole state into a checkpoint, and restores it. docs/files.md lists the keys."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from catalyst import dl
from torch.nn.parameter import is_lazy

from compressai_runner.models.weights import state_dicts
from compressai_runner.store.checkpoint import FORMAT_VERSION, Checkpoint, storable, weights_in
from compressai_runner.support import rng
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.training.data_changes import changed_held_out
from compressai_runner.training.meters import Meter, meter_totals, reduce_totals
from compressai_runner.training.runner_type import Runner
from compressai_runner.training.start import stays_stopped

_COUNTERS = (
    *("epoch_step", "batch_step", "sample_step", "loader_batch_step", "loader_sample_step"),
    *("epoch_is_open", "epoch_metrics"),
)
# Without a limit, each checkpoint would be larger than the last. metrics.jsonl has all epochs.
MAX_EPOCHS_REMEMBERED = 1000


class _StockPatience:
    """Gives Catalyst's EarlyStoppingCallback the `state_dict` methods that it lacks."""

    def __init__(self, callback: Any) -> None:
        self._fields = vars(callback)

    def state_dict(self) -> dict[str, Any]:
        return {name: self._fields[name] for name in ("best_score", "num_no_improvement_epochs")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fields.update(state)

    def _forget_scores(self, runner: Runner, loader: str) -> None:
        if self._fields["loader_key"] == loader:
            self._fields.update(best_score=None, num_no_improvement_epochs=0)


def _stateful(runner: Runner) -> dict[str, Mapping[Any, Any]]:
    """Return everything that has a `state_dict`, by its section in the checkpoint."""
    criterion, task = runner.criterion, getattr(runner, "task", None)
    groups = {
        "optimizers": runner.optimizers,
        "schedulers": runner.schedulers,
        "criteria": criterion if isinstance(criterion, dict) else {"": criterion},
        "callbacks": {
            name: _StockPatience(each) if type(each) is dl.EarlyStoppingCallback else each
            for name, each in runner.callbacks.items()
        },
        "parts": {"updater": runner.updater, "task": task, "runner": runner}
        | {"watchdog": runner._watchdog, "recovery": runner._recovery},
        "feeds": {n: runner._loop.resumable(n) for n in runner.loaders if n.startswith("train")},
    }
    return {
        section: {name: part for name, part in parts.items() if hasattr(part, "state_dict")}
        for section, parts in groups.items()
    }


def part_states(runner: Runner) -> dict[str, Any]:
    """Return the state dicts of the optimisers, callbacks and other parts, by section."""
    return {
        section: storable({name: part.state_dict() for name, part in parts.items()}, section)
        for section, parts in _stateful(runner).items()
    }


def rank_state(runner: Runner) -> dict[str, Any]:
    """Return the part of the state in which ranks differ."""
    return {"rng": rng.get_state(runner.engine.device), "meters": meter_totals(runner.batch_meters)}


def has_all_weights(runner: Runner) -> bool:
    """Return whether there is no lazy layer that still waits for its first batch."""
    states = (model.state_dict(keep_vars=True) for model in runner.models.values())
    return not any(is_lazy(value) for state in states for value in state.values())


def capture(runner: Runner, ranks: list[dict[str, Any]], with_hooks: bool) -> Checkpoint:
    """Gather the state for a checkpoint. `ranks` holds each rank's `rank_state`."""
    training = {name: state_dicts.export_weights(model) for name, model in runner.models.items()}
    with rng.preserved(runner.engine.device), runner.evaluation_weights():
        exported = {
            name: state_dicts.export_weights(model) for name, model in runner.models.items()
        }
    checkpoint: Checkpoint = {
        "format_version": FORMAT_VERSION,
        "step": runner.step,
        "epoch": runner.epoch_step,
        "models": exported,
        "hparams": runner._log.hparams,
    }
    counters = {name: getattr(runner, name) for name in _COUNTERS} | {"turn": runner._loop.turn}
    recent = itertools.islice(reversed(runner.experiment_metrics.items()), MAX_EPOCHS_REMEMBERED)
    counters["experiment_metrics"] = dict(reversed(list(recent)))
    known = set(checkpoint)
    if with_hooks:
        runner.extensions.call("on_checkpoint", checkpoint)
    checkpoint |= {key: storable(checkpoint[key], key) for key in checkpoint.keys() - known}
    return checkpoint | {
        "training_weights": {
            name: state_dicts.differing(state, exported[name]) for name, state in training.items()
        },
        "frozen": runner.frozen_names(),
        "frozen_at_start": runner._weights.frozen_at_start,
        "seed": runner.run_seed,
        "duration": runner.settings.steps or runner.num_epochs,
        "stopped": runner.need_early_stop,
        "counters": storable(counters, "metrics"),
        "rng": [rank["rng"] for rank in ranks],
        "meters": reduce_totals(rank["meters"] for rank in ranks),
        "optimizer_settings": {name: _settings(o) for name, o in runner.optimizers.items()},
        **part_states(runner),
    }


def load_models(runner: Runner, checkpoint: Checkpoint, source: Path | None) -> None:
    """Load the exported weights alone. Models that the checkpoint lacks stay as they are."""
    for name, saved in saved_weights(runner, checkpoint, source).items():
        state_dicts.load_weights(runner.models[name], saved, str(source))


def saved_weights(runner: Runner, checkpoint: Checkpoint, source: Path | None) -> dict[str, Any]:
    """Return the checkpoint's weights, by the name of the run's model that they are for."""
    states, models = weights_in(checkpoint, source), runner.models
    if len(states) == 1 and not states.keys() & models.keys():
        states = dict.fromkeys(list(models)[:1], next(iter(states.values())))
    if not states.keys() & models.keys():
        raise InputError(f"{source} has the models {list(states)}, not {list(models)}.")
    return {name: saved for name, saved in states.items() if name in models}


def _settings(optimizer: Any) -> dict[str, str]:
    """Return the optimiser's type and constructor settings, which no scheduler changes."""
    settings = {k: str(v) for k, v in optimizer.defaults.items() if k != "fused"}
    return {"type": type(optimizer).__name__} | settings


def check_optimizers(runner: Runner, checkpoint: Checkpoint, source: Path | None) -> None:
    """Refuse another type of optimiser, and warn of settings that loading its state replaces."""
    for name, optimizer in runner.optimizers.items():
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


def preview(runner: Runner, checkpoint: Checkpoint) -> None:
    """Set the step, epoch and seed, for the loggers and callbacks that start before `restore`."""
    runner.step, runner.epoch_step = checkpoint["step"], checkpoint["epoch"]
    runner.run_seed = checkpoint["seed"]


def restore(runner: Runner, checkpoint: Checkpoint, source: Path | None) -> None:
    """Restore all the state. It comes after `before_run`, in which callbacks set theirs up."""
    load_models(runner, checkpoint, source)
    for name, model in runner.models.items():
        state_dicts.overwrite(model, checkpoint["training_weights"].get(name, {}))
    # Restore only what code froze or unfroze in mid-run. `freeze` is a setting of each run.
    for key, parameter in runner.named_parameters().items():
        if (key in checkpoint["frozen"]) != (key in checkpoint["frozen_at_start"]):
            parameter.requires_grad_(key not in checkpoint["frozen"])
    _load_parts(runner, checkpoint, source)
    counters, engine = storable(checkpoint["counters"], "counters"), runner.engine
    turn = counters.pop("turn")
    runner._loop.turn = turn if turn and turn[0] in runner.loaders else None
    runner.__dict__.update(counters)
    runner.need_early_stop = stays_stopped(checkpoint, runner.settings.steps or runner.num_epochs)
    if runner._trains and runner._session.start.kind != "finished":
        for name in changed_held_out(runner, checkpoint):
            _forget_scores(runner, name)
    totals = checkpoint["meters"] if engine.is_main_process else {}
    runner.batch_meters = {name: Meter(True, *pair) for name, pair in totals.items()}
    if len(checkpoint["rng"]) == engine.num_processes:
        rng.set_state(checkpoint["rng"][engine.process_index], engine.device)
    else:
        rng.seed_all(rng.derive(runner.run_seed, runner.step, engine.process_index))


def _forget_scores(runner: Runner, loader: str) -> None:
    """Have all that compares a loader's scores start afresh."""
    say(f"{loader} has changed since step {runner.step}, so its scores are compared from here on.")
    runner.epoch_metrics.pop(loader, None)
    runner._watchdog.forget(loader)
    for callback in _stateful(runner)["callbacks"].values():
        if hasattr(callback, "_forget_scores"):
            callback._forget_scores(runner, loader)


@contextlib.contextmanager
def unchanged(runner: Runner) -> Iterator[None]:
    """Undo whatever the block does to the state that a checkpoint holds."""
    counters = {n: getattr(runner, n) for n in (*_COUNTERS, "batch_meters", "need_early_stop")}
    models = [(model, state_dicts.snapshot(model)) for model in runner.models.values()]
    parts = part_states(runner)
    with rng.preserved(runner.engine.device):
        yield
    runner.__dict__.update(counters)
    for model, before in models:
        state_dicts.overwrite(model, before)
    _load_parts(runner, parts, None)


def _load_parts(runner: Runner, states: Checkpoint, source: Path | None) -> None:
    for section, parts in _stateful(runner).items():
        for name in filter(states[section].__contains__, parts):
            try:
                parts[name].load_state_dict(storable(states[section][name], section))
            except (KeyError, ValueError, RuntimeError) as error:
                message = f"{section}.{name} in {source} does not fit this run ({error})."
                raise InputError(f"{message} Use init_from for weights alone.") from error
