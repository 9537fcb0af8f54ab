"""Feeds the training batches' rate to the controller behind `task.target_bpp`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compressai_runner.config import dry_runs
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.patching import patched
from compressai_runner.tasks.rate_target import LIMIT, RateTarget

#: Each such measurement costs a forward pass, in which CompressAI's own layers wait for a GPU.
STEPS_BETWEEN_ROUNDINGS = 25


class SteerLambda:
    """Updates a task's `RateTarget` once after each step, with the mean over batches and ranks.

    Training adds noise where coding rounds, which costs more bits. So now and then the step's last
    batch is run again as in validation, to measure by how much.
    """

    adds_metrics = False

    def __init__(self, target: RateTarget, model: nn.Module, loss: Callable[[Any], Any]) -> None:
        self._target, self._model, self._loss = target, model, loss
        self._rates: list[Tensor] = []

    def on_reset(self) -> None:
        self._target.reset()

    def before_step(self) -> None:
        self._rates = []

    def on_batch_end(self, runner: Any) -> None:
        if runner.is_train_loader:
            if "bpp_noisy" not in runner.batch_metrics:
                cure = "Pass what task.score returns to update_batch_metrics."
                raise InputError(f"the step reports no bpp_noisy. {cure}", "task.target_bpp")
            rate = torch.as_tensor(runner.batch_metrics["bpp_noisy"], device=runner.engine.device)
            self._rates.append(rate.detach().float())

    @torch.no_grad()
    def after_step(self, runner: Any) -> None:
        mean = runner.engine.mean_over_ranks
        if runner.step % STEPS_BETWEEN_ROUNDINGS == 0:
            rounded, noisy = mean(torch.stack([self._rounded_rate(runner.batch), self._rates[-1]]))
            self._target.note_rounding(rounded / noisy)
        self._target.update(mean(torch.stack(self._rates).mean()))
        # Unlike machines round differently, and a checkpoint holds only the main rank's state.
        runner.engine.copy_from_main(self._target.state_dict().values())

    def _rounded_rate(self, batch: Any) -> Tensor:
        with contextlib.ExitStack() as modes:  # `train()` would wake layers that the user froze
            for module in self._model.modules():
                modes.enter_context(patched(module, "training", False))
            return self._loss(batch)["bpp_estimate"]

    def after_run(self, runner: Any) -> None:
        is_trial = runner.step <= dry_runs.STEPS
        if float(self._target.penalty()) > 1 and runner.engine.is_main_process and not is_trial:
            found = f"training ended at {float(self._target.rate):.4g} bpp"
            cure = "Train for longer"
            if not 1.01 / LIMIT < float(self._target.gain) < LIMIT / 1.01:
                cure = "Lambda is at its limit: move task.lmbda that way, or change the model"
            warn(f"task.target_bpp is {self._target.bpp:g}, but {found}. {cure}")

    def state_dict(self) -> dict[str, Tensor]:
        return self._target.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._target.load_state_dict(state)
