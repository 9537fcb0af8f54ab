"""BaseRunner's default step, which turns features into logits as Catalyst's does."""

from collections.abc import Mapping
from typing import Any

from catalyst import dl
from catalyst.core.callback import IBackwardCallback, ICriterionCallback, IOptimizerCallback

from compressai_runner.callbacks.base import Callback
from compressai_runner.support.errors import InputError
from compressai_runner.training.hooks import Extensions


def named(batch: Any) -> Mapping[str, Any]:
    """Return a batch as a mapping. A tuple's first two items become `features` and `targets`."""
    if not isinstance(batch, Mapping):
        items = batch if isinstance(batch, list | tuple) else [batch]
        batch = dict(zip(("features", "targets"), items, strict=False))
    if "features" not in batch:
        raise InputError(
            f"a batch has the keys {list(batch)}. Name them features and targets (an input_proc "
            "hook can), or override train_step and valid_step."
        )
    return batch


def forward(runner: dl.Runner, batch: Any) -> Any:
    """Run the model and the criterion on a batch, and return the logits.

    It leaves `features`, `targets` and `logits` in `runner.batch`, for stock callbacks.
    """
    batch = named(batch)
    logits = runner.model(batch["features"])
    runner.batch = {**batch, "logits": logits}
    scored = runner.criterion is not None and not runner.extensions.include(ICriterionCallback)
    if scored and ("targets" in batch or not runner.is_infer_loader):
        loss = runner.criterion(logits, batch.get("targets", batch["features"]))
        runner.update_batch_metrics(loss if isinstance(loss, Mapping) else {"loss": loss})
    return logits


class _Update(Callback):
    """Minimises the metric `loss` after each training batch."""

    order = dl.CallbackOrder.Optimizer

    def on_batch_end(self, runner: dl.Runner) -> None:
        if runner.is_train_loader:
            if "loss" not in runner.batch_metrics:
                raise InputError("there is no 'loss' to minimise. Give a criterion.")
            runner.update(runner.batch_metrics["loss"])


def missing_callbacks(extensions: Extensions) -> dict[str, Any]:
    """Return the callbacks for the backward pass and optimiser step that the user has not given."""
    backward, steps = map(extensions.include, (IBackwardCallback, IOptimizerCallback))
    if backward and steps:
        return {}
    if backward:
        return {"_optimizer": dl.OptimizerCallback("loss")}
    return {"_backward": dl.BackwardCallback("loss")} if steps else {"_update": _Update()}
