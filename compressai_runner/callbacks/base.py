"""The base class of the built-in callbacks, and what they see of the runner."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from catalyst import dl
from torch import nn

from compressai_runner.config.schema import Settings
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.support.console import warn
from compressai_runner.support.errors import describe
from compressai_runner.training.components import Components
from compressai_runner.training.engine import Engine
from compressai_runner.training.superlogger import Superlogger


class Runner(Protocol):
    """The members of `BaseRunner` that the built-in callbacks use. It documents them."""

    engine: Engine
    settings: Settings
    hparams: Mapping[str, Any]
    folder: RunFolder | None
    started_from: Path | None
    run_seed: int
    run_components: Components
    superlogger: Superlogger
    models: dict[str, nn.Module]
    model_module: Any
    schedulers: dict[str, Any]
    callbacks: dict[Any, Any]
    loaders: dict[str, Any]
    loader: Any
    loader_key: str
    loader_batch_len: int
    is_train_loader: bool
    step: int
    total_steps: int | None
    epoch_step: int
    epoch_is_open: bool
    step_metrics: dict[str, float]
    loader_metrics: dict[str, Any]
    epoch_metrics: dict[str, dict[str, Any]]
    expected_metrics: dict[str, Collection[str]]

    def stop(self) -> None: ...
    def named_parameters(self) -> dict[str, nn.Parameter]: ...
    def set_weights(self, states: Mapping[str, Any]) -> None: ...
    def log_hparams(self, hparams: Mapping[str, Any]) -> None: ...
    def log_artifact(
        self, tag: str, artifact: Any = None, path_to_artifact: Any = None
    ) -> None: ...


class Callback(dl.Callback):
    """A Catalyst callback that can check its settings before the run starts."""

    order = dl.CallbackOrder.External
    #: If any callback adds metrics, a monitored name cannot be checked before its loader has run.
    adds_metrics = False

    def __init__(self) -> None:
        super().__init__(self.order)

    def check_settings(self, runner: Runner) -> None:
        """Raise `InputError` for settings that cannot work, before the run writes anything."""


def known_metrics(runner: Runner) -> dict[str, Collection[str] | None]:
    """Return each loader's metric names, or None where they are not known before it has run."""
    return {name: runner.expected_metrics.get(name) for name in (*runner.loaders, "_epoch_")}


@contextlib.contextmanager
def only_warning(what: str) -> Iterator[None]:
    """Turn an exception in the block into a warning, for optional work that must not end a run."""
    try:
        yield
    except Exception as error:
        warn(f"{what} left out: {describe(error)}")
