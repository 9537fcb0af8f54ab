"""The runner behind scikit-learn's interface."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from compressai_runner.config.components import TASKS
from compressai_runner.data.sources import pictures_in
from compressai_runner.media.samples import RGB8
from compressai_runner.models.updating import update_tables
from compressai_runner.runners.base import BaseRunner
from compressai_runner.runners.compression import CompressionRunner
from compressai_runner.support.extras import lacking
from compressai_runner.training.batches import to_device

try:
    from sklearn.base import BaseEstimator
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError(lacking("Estimator", "sklearn")) from error

_QUIET = {"provenance": None, "model_summary": None}


@dataclass(repr=False, eq=False)
class Estimator(BaseEstimator):
    """With a `criterion`, a supervised model; without, a codec of images shaped (N, 3, H, W).

    `score` is the negated mean loss, so that higher is better. `predict` gives the labels for
    integer or text targets, else the model's outputs; for a codec, the decoded images.
    """

    model: Any
    criterion: Any = None
    task: Any = None
    optimizer: str = "adam"
    lr: float = 1e-3
    epochs: int = 10
    batch_size: int = 16
    seed: int | None = 0
    device: str = "auto"

    def fit(self, X: Any, y: Any = None) -> "Estimator":
        self.__dict__.pop("classes_", None)
        if y is not None and np.asarray(y).dtype.kind != "f":
            self.classes_ = np.unique(y)
        runner, own = self._runner()
        runner.train(
            model=copy.deepcopy(self.model),  # fitting must leave the parameters as they were given
            optimizer={"type": self.optimizer, "lr": float(self.lr)},
            loaders={"train": self._loader(X, y, shuffle=True)},
            num_epochs=int(self.epochs),
            **own,
        )
        self.model_ = runner.model_module
        return self

    def score(self, X: Any, y: Any = None) -> float:
        check_is_fitted(self, "model_")
        runner, own = self._runner()
        runner.train(model=self.model_, loaders={"valid": self._loader(X, y)}, **own)
        return -runner.epoch_metrics["valid"]["loss"]

    @torch.no_grad()
    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "model_")
        self.model_.eval()
        if self.criterion is None:
            return self._decoded(X)
        device = next(self.model_.parameters()).device
        outputs = torch.cat([self.model_(x.to(device)).cpu() for (x,) in self._loader(X)])
        if hasattr(self, "classes_"):
            return self.classes_[outputs.argmax(1).numpy()]
        return outputs.numpy()

    def _decoded(self, X: Any) -> np.ndarray:
        update_tables(self.model_)
        codec = TASKS.build(self.task or "image", "task", model=self.model_).codec()
        images = [p.pixels for batch in self._loader(X) for p in pictures_in(batch, 0)]
        decoded = torch.stack([codec.decode(codec.encode(image).data) for image in images]).numpy()
        return decoded if np.asarray(X).dtype == np.uint8 else decoded / np.float32(RGB8.peak)

    def _runner(self) -> tuple[BaseRunner, dict[str, Any]]:
        shared = {"seed": self.seed, "engine": self.device, "callbacks": _QUIET, "dry_run": False}
        shared["loggers"] = {"console": None}
        if self.criterion is None:
            return CompressionRunner(), shared | {"task": self.task}
        return BaseRunner(), shared | {"criterion": self.criterion}

    def _loader(self, X: Any, y: Any = None, shuffle: bool = False) -> DataLoader:
        columns = [np.asarray(X)]
        if y is not None and self.criterion is not None:
            columns.append(self._encoded(y) if hasattr(self, "classes_") else np.asarray(y))
        tensors = to_device(columns, torch.device("cpu"))
        return DataLoader(TensorDataset(*tensors), int(self.batch_size), shuffle)

    def _encoded(self, labels: Any) -> np.ndarray:
        if unseen := np.setdiff1d(labels, self.classes_).tolist():
            raise ValueError(f"the labels {unseen[:5]} were not among those given to fit")
        return np.searchsorted(self.classes_, labels)
