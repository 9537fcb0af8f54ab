"""Gives a new run its linear start, from its own first batches."""

import contextlib
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from compressai_runner.models.linear_start.path import UnsuitedError
from compressai_runner.models.linear_start.start import LinearStart, start_linear
from compressai_runner.models.restoring import restored
from compressai_runner.support import rng
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.training.batches import batch_size, to_device
from compressai_runner.training.components import Components
from compressai_runner.training.resumable_loader import make_resumable
from compressai_runner.training.state import RunState

KEY = "init.transforms"
_SAMPLES, _ENTROPY_STEPS = 96, 200


@dataclass(frozen=True)
class FirstTransforms:
    """Holds what there is to say about the start, once train.log is open."""

    start: LinearStart

    def announce(self) -> None:
        start, layers = self.start, self.start.layers
        kind = f"{'lapped ' if start.is_lapped else ''}KLT of {start.block}x{start.block} blocks"
        say(
            f"Starting as a {kind}: {start.channels} channels, through {len(layers)} layers from "
            f"{layers[0]} to {layers[-1]}. The entropy model had {start.entropy_steps} steps on it."
        )

    def record(self) -> dict[str, object]:
        return {"linear_start": asdict(self.start)}


def start_transforms(state: RunState, components: Components, *, briefly: bool) -> FirstTransforms:
    """Start the main model on this rank. Only its parameters change, and none if it is refused.

    `briefly` is for a run that is only checked. A short run, too, spends no more batches and steps
    on its start than on training.
    """
    model, task, device = components.main_model, components.task, components.engine.device
    cure = f"To start from random weights, set {KEY}=null, in every run that you compare."
    if task is None:
        raise InputError(f"it needs the task of a CompressionRunner. {cure}", KEY)
    steps = 0 if briefly else min(_ENTROPY_STEPS, state.total_steps or _ENTROPY_STEPS)
    batches = _first_batches(state, components, max(1, steps))

    def loss(batch: Any) -> Tensor:
        return task.loss(batch)["loss"]

    with rng.preserved(device), restored([task, *components.models.values()], keep_new=True):
        rng.seed_all(rng.derive(state.run_seed, KEY))
        try:
            with model.register_forward_hook(lambda _, inputs, output: task.named(output)):
                start = start_linear(model.train(), loss, batches, steps)
        except UnsuitedError as error:
            fault = f"{type(model).__name__} cannot start as a KLT: {error}."
            raise InputError(f"{fault} {cure}", KEY) from None
        values = [parameter.detach().clone() for parameter in model.parameters()]
    with torch.no_grad():
        for parameter, value in zip(model.parameters(), values, strict=True):
            parameter.copy_(value)
    return FirstTransforms(start)


def _first_batches(state: RunState, components: Components, most: int) -> list[Any]:
    """Read this rank's first batches with a reader of their own, so that training gets them too."""
    engine, (name, loader) = components.engine, next(iter(components.training_loaders.items()))
    reader = make_resumable(
        name, loader, state.run_seed, engine.process_index, engine.num_processes
    )
    batches: list[Any] = []
    with contextlib.closing(reader):
        for batch in reader.endless():
            batches.append(to_device(batch, engine.device))
            if len(batches) == most or sum(map(batch_size, batches)) >= _SAMPLES:
                break
    return batches
