"""Where a run stands: its counters, its metrics and its stop flag."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from compressai_runner.config.schema import Settings
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.training.batches import batch_size
from compressai_runner.training.meters import Meter, is_scalar, update_meters
from compressai_runner.training.resumable_loader import length

_COUNTERS = (
    *("epoch_step", "batch_step", "sample_step", "loader_batch_step", "loader_sample_step"),
    *("epoch_is_open", "epoch_metrics"),
)
# Without a limit, each checkpoint would be larger than the last. metrics.jsonl has all epochs.
MAX_EPOCHS_REMEMBERED = 1000


@dataclass(eq=False)
class RunState:
    """The data that the parts of a run share. `BaseRunner` documents the fields that it shows."""

    # The run.
    settings: Settings = field(default_factory=Settings)
    num_epochs: int = 1
    total_steps: int | None = None
    run_seed: int = 0
    #: Every rank has the `logdir`, and only the main one has the `folder`, once it is locked.
    logdir: Path | None = None
    folder: RunFolder | None = None
    started_from: Path | None = None
    #: The digest of the code behind the weights.
    code_digest: str | None = None
    expected_metrics: dict[str, Collection[str]] = field(default_factory=dict)
    step: int = 0
    batch_step: int = 0
    sample_step: int = 0
    need_early_stop: bool = False
    experiment_metrics: dict[int, Any] = field(default_factory=dict)

    # The epoch.
    epoch_step: int = 0
    epoch_is_open: bool = False
    epoch_metrics: dict[str, dict[str, Any]] = field(default_factory=dict)

    # The loader whose turn it is.
    loader_key: Any = None
    loader: Any = None
    is_train_loader: bool = False
    is_valid_loader: bool = False
    is_infer_loader: bool = True
    #: While a training loader runs: its name, and the step that ends its turn under `steps`.
    turn: tuple[str, int] | None = None
    loader_batch_size: int = 0
    loader_batch_len: int = 0
    loader_sample_len: int = 0
    loader_batch_step: int = 0
    loader_sample_step: int = 0
    loader_metrics: dict[str, Any] = field(default_factory=dict)
    batch_meters: dict[str, Meter] = field(default_factory=dict)
    #: What its batches have returned, if `train_end` or its like wants that.
    outputs: list[Any] = field(default_factory=list)

    # The batch.
    batch: Any = None
    batch_size: int = 0
    output: Any = None
    batch_metrics: dict[str, Any] = field(default_factory=dict)
    step_metrics: dict[str, float] = field(default_factory=dict)

    @property
    def duration(self) -> int:
        """The run's length, in steps if it is given so, and else in epochs."""
        return self.settings.steps or self.num_epochs

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended or, during an epoch, whether that is the last one."""
        reached = self.step if self.settings.steps else self.epoch_step
        return self.need_early_stop or reached >= self.duration

    def reset(self) -> None:
        """Forget all progress."""
        self.step = self.epoch_step = self.batch_step = self.sample_step = 0
        self.epoch_is_open = self.need_early_stop = False
        self.loader_key = self.turn = None
        self.epoch_metrics, self.experiment_metrics, self.outputs = {}, {}, []

    def start_epoch(self) -> None:
        if not self.epoch_is_open:
            self.epoch_step += 1
        self.epoch_is_open = True
        self.epoch_metrics = {"_epoch_": {"epoch": self.epoch_step}}

    def start_loader(self) -> None:
        self.is_train_loader = self.loader_key.startswith("train")
        self.is_valid_loader = self.loader_key.startswith("valid")
        self.is_infer_loader = self.loader_key.startswith("infer")
        self.loader_batch_size = getattr(self.loader, "batch_size", None) or 0
        self.loader_batch_len = length(self.loader) or 0
        self.loader_sample_len = length(getattr(self.loader, "dataset", None)) or 0
        self.loader_batch_step = self.loader_sample_step = 0
        self.loader_metrics, self.batch_meters = {}, {}

    def start_batch(self, ranks: int) -> None:
        self.batch_size = batch_size(self.batch)
        self.batch_step += 1
        self.loader_batch_step += 1
        self.sample_step += self.batch_size * ranks
        self.loader_sample_step += self.batch_size * ranks
        self.batch_metrics = {}

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Add to the batch's metrics, and add the scalars among them to the loader's means."""
        self.batch_metrics.update(metrics)
        readings = []
        for name, value in metrics.items():
            if is_scalar(value):
                if name not in self.batch_meters:
                    self.batch_meters[name] = Meter(finite_only=self.is_train_loader)
                reading = value.detach() if isinstance(value, Tensor) else value
                readings.append((self.batch_meters[name], reading))
        update_meters(readings, self.batch_size)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undo what the block assigns to the fields that a checkpoint holds."""
        before = {n: getattr(self, n) for n in (*_COUNTERS, "batch_meters", "need_early_stop")}
        yield
        self.load_state_dict(before)

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in (*_COUNTERS, "turn")}
        recent = itertools.islice(reversed(self.experiment_metrics.items()), MAX_EPOCHS_REMEMBERED)
        return counters | {"experiment_metrics": dict(reversed(list(recent)))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
