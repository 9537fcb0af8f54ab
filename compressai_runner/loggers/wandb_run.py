"""Weights & Biases. Catalyst's logger counts epochs, never resumes, and loses every artifact."""

import re
from typing import Any

import numpy as np

from compressai_runner.loggers.base import Place, caption_of, place_of
from compressai_runner.loggers.tracker import Tracker, as_file
from compressai_runner.support.extras import import_extra


def wandb(
    log_batch_metrics: bool = True, log_epoch_metrics: bool = True, **arguments: Any
) -> "WandbRun":
    """Log to Weights & Biases, by optimiser step. Only offline mode is tested.

    Args:
        log_batch_metrics: Whether to log the training steps' metrics.
        log_epoch_metrics: Whether to log each loader's means.
        **arguments: The arguments of `wandb.init`, such as `project`. `name` is by default the
            run's.

    Returns:
        The logger, which opens its run when ours starts. A resumed run goes on in it.

    Raises:
        InputError: If the `wandb` extra is not installed.
    """
    return WandbRun(log_batch_metrics, log_epoch_metrics, arguments)


class WandbRun(Tracker):
    """Logs to one run. `stock` is a `dl.WandbLogger`, whose constructor has started one already."""

    name = "wandb"

    def __init__(
        self, batches: bool, epochs: bool, arguments: dict[str, Any], stock: Any = None
    ) -> None:
        super().__init__(batches, epochs)
        self._wandb, self._arguments, self._stock = import_extra("wandb"), arguments, stock

    @classmethod
    def taking_over(cls, stock: Any) -> "WandbRun":
        return cls(stock.log_batch_metrics, stock.log_epoch_metrics, {}, stock)

    @property
    def logger(self) -> Any:
        return self.run

    def open_run(self, key: str | None, title: str | None) -> str:
        if self._stock:
            self.run = self._stock.run = self._run_of_stock(key)
        else:
            earlier = {"id": key, "resume": "allow"} if key else {}
            self.run = self._wandb.init(**{"name": title, **earlier, **self._arguments})
        self.run.define_metric("*", step_metric="step")
        self._step, self._row = -1, self.run.step - 1
        return self.run.id

    def _run_of_stock(self, key: str | None) -> Any:
        """Return the run that it has started or, in place of that, one with the same settings."""
        run, settings = self._stock.run, self._stock.run.settings
        is_ours = key in (None, run.id) or settings.resume  # or the user has chosen it
        if is_ours and not getattr(self._stock, "has_closed", False):
            return run
        config = dict(run.config) if key else {}
        run.finish()
        settings.run_id, settings.resume = key, "allow" if key else None
        return self._wandb.init(settings=settings, config=config, allow_val_change=True)

    def _log(self, values: dict[str, Any], step: int) -> None:
        """W&B drops a row whose number does not rise, so its own `Step` may run ahead of ours."""
        if step != self._step:
            self._step, self._row = step, max(step, self._row + 1)
        self.run.log(values | {"step": step}, step=self._row)

    def _show(self, tag: str, value: Any, runner: Any) -> None:
        place = place_of(runner)
        self._log({place.tagged(tag): value}, place.step)

    def log_hparams(self, hparams: dict[str, Any], runner: Any = None) -> None:
        self.run.config.update(hparams, allow_val_change=True)

    def log_scalars(self, metrics: dict[str, float], scope: str, place: Place) -> None:
        self._log({f"{n}_{scope}/{place.loader}": v for n, v in metrics.items()}, place.step)

    def log_image(self, tag: str, image: np.ndarray, runner: Any, scope: str | None = None) -> None:
        self._show(tag, self._wandb.Image(image, caption=caption_of(runner) or None), runner)

    def log_figure(self, tag: str, figure: Any, runner: Any, scope: str | None = None) -> None:
        self._show(tag, self._wandb.Plotly(figure), runner)

    def log_distribution(self, tag: str, values: Any, runner: Any, scope: Any = None) -> None:
        self._show(f"{tag}_histogram", self._wandb.Histogram(values), runner)

    def log_artifact(
        self,
        tag: str,
        runner: Any,
        artifact: object = None,
        path_to_artifact: str | None = None,
        scope: str | None = None,
    ) -> None:
        name = re.sub(r"[^A-Za-z0-9_.-]", "-", f"{self.run.id}-{tag}")[:128]
        with as_file(tag, artifact, path_to_artifact) as file:
            self.run.log_artifact(str(file), name=name, type="artifact")

    def close_log(self) -> None:
        if self._stock:
            self._stock.has_closed = True
        self.run.finish(exit_code=int(self._status in ("failed", "interrupted")))
