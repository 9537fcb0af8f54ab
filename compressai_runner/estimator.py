"""Wraps the runner as a scikit-learn estimator."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from compressai_runner.codecs.apart import apart
from compressai_runner.config.components import TASKS
from compressai_runner.data.sources import pictures_in
from compressai_runner.models.weights.updating import update_tables
from compressai_runner.runners.base import BaseRunner
from compressai_runner.runners.compression import CompressionRunner
from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import lacking
from compressai_runner.training.batches import to_device

try:
    from sklearn.base import BaseEstimator
    from sklearn.model_selection import train_test_split
    from sklearn.utils.validation import check_is_fitted
except ImportError as error:
    raise ImportError(lacking("Estimator", "sklearn")) from error

_QUIET = {"provenance": None, "model_summary": None, "progress": None}


@dataclass(repr=False, eq=False)
class Estimator(BaseEstimator):
    """Trains a torch model as a scikit-learn estimator, for tools such as `GridSearchCV`.

    With a `criterion`, it is a supervised model. Without one, it is a codec for images of shape (N,
    3, H, W), given as uint8 or as floats from 0 to 1. It needs the `sklearn` extra.

    Args:
        model: A torch module, or a mapping as under `model` in a config. `fit` trains a copy.
        criterion: The loss of a supervised model, such as `nn.CrossEntropyLoss()`, or None for a
            codec.
        task: A codec's task, as under `task` in a config. None is the `image` task. It is ignored
            if there is a `criterion`.
        optimizer: The optimiser's name, as under `optimizer.type` in a config.
        lr: The learning rate.
        epochs: The number of passes over the data that `fit` makes.
        batch_size: The number of samples in a batch.
        seed: The random seed, or None for a new one each time.
        device: Where the model runs: `auto`, `cpu`, `cuda` or `cuda:N`.

    Attributes:
        model_: The trained model, after `fit`.
        classes_: The sorted labels, after a `fit` whose targets were not floats.
        validation_scores_: Each epoch's `score` on the held-out samples, after a `fit` with
            `val_size`.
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

    def fit(self, X: Any, y: Any = None, val_size: float | None = None) -> "Estimator":
        """Train a copy of `model`, and keep it as `model_`.

        Args:
            X: The inputs, as an array with the samples on its first axis.
            y: The targets. Floats are used as they are, and anything else, such as integers or
                text, is taken as class labels. A codec needs none.
            val_size: The share of the samples, or as an integer their number, to hold out at
                random. They are not trained on, and are scored after each epoch.

        Returns:
            This estimator.

        Raises:
            InputError: If a setting is not valid, or the model does not fit the task.
        """
        for fitted in ("classes_", "validation_scores_"):
            self.__dict__.pop(fitted, None)
        if y is not None and np.asarray(y).dtype.kind != "f":
            self.classes_ = np.unique(y)
        runner, own = self._runner()
        runner.train(
            model=copy.deepcopy(self.model),  # fitting must leave the parameters as they were given
            optimizer={"type": self.optimizer, "lr": float(self.lr)},
            loaders=self._split(X, y, val_size),
            num_epochs=int(self.epochs),
            **own,
        )
        self.model_ = runner.model_module
        if val_size:
            epochs = runner.experiment_metrics.values()
            self.validation_scores_ = [-each["valid"]["loss"] for each in epochs]
        return self

    def score(self, X: Any, y: Any = None) -> float:
        """Return the negative of the trained model's mean loss, so that higher is better.

        Args:
            X: The inputs, as for `fit`.
            y: The targets, as for `fit`.

        Returns:
            The negated mean loss over the samples.

        Raises:
            NotFittedError: If `fit` has not been called.
            ValueError: If `y` has a label that `fit` did not see.
        """
        check_is_fitted(self, "model_")
        runner, own = self._runner()
        runner.train(model=self.model_, loaders={"valid": self._loader(X, y)}, **own)
        return -runner.epoch_metrics["valid"]["loss"]

    @torch.no_grad()
    def predict(self, X: Any) -> np.ndarray:
        """Run the trained model on the inputs. A codec encodes each image and decodes it again.

        Args:
            X: The inputs, as for `fit`.

        Returns:
            The predicted labels if `fit` was given class labels, and otherwise the model's outputs.
                For a codec, the decoded images: uint8 if `X` is, or else floats from 0 to 1.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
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
        (codec,) = apart([TASKS.build(self.task or "image", "task", model=self.model_).codec()])
        codec.check()
        samples = codec.medium.samples
        images = [p.pixels for batch in self._loader(X) for p in pictures_in(batch, 0, samples)]
        decoded = torch.stack([codec.decode(codec.encode(image).data) for image in images]).numpy()
        return decoded if np.asarray(X).dtype == np.uint8 else decoded / np.float32(samples.peak)

    def _runner(self) -> tuple[BaseRunner, dict[str, Any]]:
        shared = {"seed": self.seed, "engine": self.device, "callbacks": _QUIET, "dry_run": False}
        shared["loggers"] = {"console": None}
        if self.criterion is None:
            return CompressionRunner(), shared | {"task": self.task}
        return BaseRunner(), shared | {"criterion": self.criterion}

    def _split(self, X: Any, y: Any, val_size: float | None) -> dict[str, DataLoader]:
        if not val_size:
            return {"train": self._loader(X, y, shuffle=True)}
        X, y = np.asarray(X), None if y is None else np.asarray(y)
        seed = None if self.seed is None else self.seed % 2**32
        try:
            parts = train_test_split(np.arange(len(X)), test_size=val_size, random_state=seed)
        except ValueError:
            cure = f"a share between 0 and 1, or a number of samples below {len(X)}"
            raise InputError(f"expected {cure}, got {val_size!r}.", "val_size") from None
        return {
            name: self._loader(X[rows], None if y is None else y[rows], shuffle=name == "train")
            for name, rows in zip(("train", "valid"), parts, strict=True)
        }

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
