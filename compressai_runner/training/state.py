"""A run's whole state, to a checkpoint and back. docs/files.md describes the keys."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from catalyst import dl

from compressai_runner.models import weights
from compressai_runner.store.checkpoint import FORMAT_VERSION, Checkpoint, storable, weights_in
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.training.loop import Loop
from compressai_runner.training.meters import Meter, reduce_totals

_COUNTERS = (
    *("epoch_step", "batch_step", "sample_step", "loader_batch_step", "loader_sample_step"),
    *("epoch_is_open", "turn", "epoch_metrics"),
)
# Or each checkpoint of a long run would cost more than the one before. metrics.jsonl has them all.
MAX_EPOCHS_REMEMBERED = 1000


class _StockPatience:
    """The state dict that Catalyst's EarlyStoppingCallback lacks."""

    def __init__(self, callback: Any) -> None:
        self._fields = vars(callback)

    def state_dict(self) -> dict[str, Any]:
        return {name: self._fields[name] for name in ("best_score", "num_no_improvement_epochs")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fields.update(state)


def _stateful(loop: Loop) -> dict[str, Mapping[Any, Any]]:
    """Everything with a `state_dict`, by its section in the checkpoint."""
    groups = {
        "optimizers": loop.optimizers,
        "schedulers": loop.schedulers,
        "criteria": loop.criterion if isinstance(loop.criterion, dict) else {"": loop.criterion},
        "callbacks": {
            name: _StockPatience(each) if type(each) is dl.EarlyStoppingCallback else each
            for name, each in loop.callbacks.items()
        },
        "parts": {"updater": loop.updater, "task": getattr(loop, "task", None), "runner": loop},
        "feeds": {name: loop.feed_for(name) for name in loop.loaders if name.startswith("train")},
    }
    return {
        section: {name: part for name, part in parts.items() if hasattr(part, "state_dict")}
        for section, parts in groups.items()
    }


def part_states(loop: Loop) -> dict[str, Any]:
    return {
        section: storable({name: part.state_dict() for name, part in parts.items()}, section)
        for section, parts in _stateful(loop).items()
    }


def rank_state(loop: Loop) -> dict[str, Any]:
    """The part of the state in which ranks differ."""
    return {"rng": rng.get_state(loop.engine.device), "meters": loop.meter_totals()}


def capture(loop: Loop, ranks: list[dict[str, Any]]) -> Checkpoint:
    training = {name: weights.export_weights(model) for name, model in loop.models.items()}
    with rng.preserved(loop.engine.device), loop.evaluation_weights():
        exported = {name: weights.export_weights(model) for name, model in loop.models.items()}
    checkpoint: Checkpoint = {
        "format_version": FORMAT_VERSION,
        "step": loop.step,
        "epoch": loop.epoch_step,
        "models": exported,
        "hparams": loop._logged_hparams,
    }
    counters = {name: getattr(loop, name) for name in _COUNTERS}
    recent = itertools.islice(reversed(loop.experiment_metrics.items()), MAX_EPOCHS_REMEMBERED)
    counters["experiment_metrics"] = dict(reversed(list(recent)))
    known = set(checkpoint)
    loop.extensions.call("on_checkpoint", checkpoint)
    checkpoint |= {key: storable(checkpoint[key], key) for key in checkpoint.keys() - known}
    return checkpoint | {
        "training_weights": {
            name: weights.differing(state, exported[name]) for name, state in training.items()
        },
        "frozen": loop.frozen_names(),
        "frozen_at_start": loop.frozen_at_start,
        "seed": loop.run_seed,
        "duration": loop.settings.steps or loop.num_epochs,
        "stopped": loop.need_early_stop,
        "counters": storable(counters, "metrics"),
        "rng": [rank["rng"] for rank in ranks],
        "meters": reduce_totals(rank["meters"] for rank in ranks),
        "optimizer_settings": {name: _settings(o) for name, o in loop.optimizers.items()},
        **part_states(loop),
    }


def load_models(loop: Loop, checkpoint: Checkpoint, source: Path) -> None:
    """The exported weights alone. Models that the checkpoint lacks stay as they are."""
    states, models = weights_in(checkpoint, source), loop.models
    if len(states) == 1 and not states.keys() & models.keys():
        states = dict.fromkeys(list(models)[:1], next(iter(states.values())))
    if not states.keys() & models.keys():
        raise InputError(f"{source} has the models {list(states)}, not {list(models)}.")
    for name in states.keys() & models.keys():
        weights.load_weights(models[name], states[name], str(source))


def _settings(optimizer: Any) -> dict[str, str]:
    """What the optimiser was made with, which no scheduler changes."""
    settings = {k: str(v) for k, v in optimizer.defaults.items() if k != "fused"}
    return {"type": type(optimizer).__name__} | settings


def check_optimizers(loop: Loop, checkpoint: Checkpoint, source: Path) -> None:
    """An optimiser's state brings its settings along, which must not happen unnoticed."""
    for name, optimizer in loop.optimizers.items():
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


def restore(loop: Loop, checkpoint: Checkpoint, source: Path, started: bool = True) -> None:
    """Everything. Until the run has `started`, not the callbacks, which may still set up."""
    load_models(loop, checkpoint, source)
    for name, model in loop.models.items():
        weights.overwrite(model, checkpoint["training_weights"].get(name, {}))
    # What code froze in mid-run comes back. What `freeze` says is a setting of each run.
    for key, parameter in loop.named_parameters().items():
        if (key in checkpoint["frozen"]) != (key in checkpoint["frozen_at_start"]):
            parameter.requires_grad_(key not in checkpoint["frozen"])
    if loop.run_seed != checkpoint["seed"]:
        loop.run_seed = checkpoint["seed"]
        loop.feeds.clear()
    for section, parts in _stateful(loop).items():
        for name, part in parts.items() if started or section != "callbacks" else ():
            if name in checkpoint[section]:
                _load(
                    part, storable(checkpoint[section][name], section), f"{section}.{name}", source
                )
    loop.step = checkpoint["step"]
    for name, value in storable(checkpoint["counters"], "counters").items():
        setattr(loop, name, value)
    if loop.turn and loop.turn[0] not in loop.loaders:
        loop.turn = None
    extended = (loop.settings.steps or loop.num_epochs) > checkpoint["duration"]
    loop.need_early_stop = checkpoint["stopped"] and not extended
    _restore_rank(loop, checkpoint)


def _load(part: Any, state: Any, name: str, source: Path) -> None:
    try:
        part.load_state_dict(state)
    except (KeyError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} in {source} does not fit this run ({error}). Use init_from for weights alone."
        ) from error


def _restore_rank(loop: Loop, checkpoint: Checkpoint) -> None:
    engine = loop.engine
    totals = checkpoint["meters"] if engine.is_main_process else {}
    loop.batch_meters = {name: Meter(True, *pair) for name, pair in totals.items()}
    if len(checkpoint["rng"]) == engine.num_processes:
        rng.set_state(checkpoint["rng"][engine.process_index], engine.device)
    else:
        rng.seed_all(rng.derive(loop.run_seed, loop.step, engine.process_index))
