"""The built-in training step, as fast as the device and the model allow.

It has two halves: the gradients of one batch, and the update. Each is a graph of its own, so
accumulation is several replays of the first, and ranks average their gradients between the two.
"""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressai_runner.core.context import Context
from compressai_runner.core.levels import Levels
from compressai_runner.core.replay import Replayed
from compressai_runner.core.replayed_update import ReplayedUpdate, addresses
from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.models.fast import fast_forms
from compressai_runner.models.reentrant import gradients_dropped, is_reentrant
from compressai_runner.optim.stepping import held
from compressai_runner.support import rng
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError, describe, is_out_of_memory
from compressai_runner.support.memory import keep_freed_memory
from compressai_runner.support.patching import patched

Metrics = dict[str, Any]

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class Step:
    """Trains on `task.loss`. What does not work is dropped, one level at a time, with a line."""

    def __init__(self, runner: Context, task: Any, levels: Levels) -> None:
        self.runner, self.engine, self.updater = runner, runner.engine, runner.updater
        self.task = task
        self.levels = levels
        self._names = list(self.updater.optimizers)
        self._arithmetic = contextlib.ExitStack()
        self._proven = False
        self._reentrant: bool | None = None
        self.update = levels.graphs and ReplayedUpdate(self.updater, levels.graphs)
        self.gradients = Replayed(
            "the forward and backward pass",
            self._gradients,
            levels.graphs,
            roots=lambda: {"model": runner.model, "task": task},
            settings=self._settings,
            obstacle=self._obstacle,
        )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.levels.fast_forms and self.engine.device.type == "cpu":
            keep_freed_memory()
        with self._arithmetic:
            self._apply_levels()
            yield
        for optimizer in self.updater.optimizers.values() if self.update else ():
            optimizer.zero_grad()

    def __call__(self, batch: Any) -> Metrics:
        metrics, finite = self._falling_back(batch)
        self.engine.note_loss(finite)
        self.updater.apply(self._names, self.update)
        return metrics

    def _gradients(self, batch: Any) -> tuple[Metrics, Tensor]:
        parameters = self.updater.trained_by(self._names)
        with self.engine.autocast():
            metrics = self._loss(batch)
        # One backward pass serves both losses, since their parameters are disjoint.
        total = metrics["loss"] + metrics.get("aux_loss", 0)
        with _added_at_once(parameters):
            self._backward(total / self.updater.batches_in_step, parameters)
        return tree_map_only(Tensor, Tensor.detach, metrics), total.isfinite().all()

    def _backward(self, loss: Tensor, parameters: list[Tensor]) -> None:
        if self._reentrant is None:
            self._reentrant = is_reentrant(loss)
        if not self._reentrant:
            self.engine.scaled_backward(loss, inputs=parameters)
            return
        everything = {p for model in self.runner.models.values() for p in model.parameters()}
        with gradients_dropped(everything.difference(parameters)):
            self.engine.scaled_backward(loss)

    def _apply_levels(self) -> None:
        self._arithmetic.close()
        enter, models = self._arithmetic.enter_context, self.runner.models.values()
        enter(patched(self.engine, "precision", self.levels.precision))
        if self.levels.fast_forms:
            enter(fast_forms(models))
        if self.engine.half_type:
            enter(float32_entropy_models(models, self.engine.device.type))
        self._loss, self._reentrant = self.task.loss, None
        if self.levels.compiled:
            # By default, compiled code would not notice a hook that is added later.
            enter(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
            if self.engine.device.type == "cpu":
                # It would make all convolutions channels_last, where a strided 1x1 one crashes.
                inductor = importlib.import_module("torch._inductor.config")
                enter(inductor.patch(layout_optimization=False))
            # Or the ninth run in a process would find the compiler's cache for this code full.
            self._arithmetic.callback(torch._dynamo.eval_frame.remove_from_cache, self._loss)
            self._loss = torch.compile(self._loss, dynamic=False)

    def _falling_back(self, batch: Any) -> tuple[Metrics, Tensor]:
        draws = None if self._proven else rng.get_state(self.engine.device)
        asked = self.levels
        causes: dict[str, str] = {}
        while True:
            try:
                outcome = self.gradients(batch)
                break
            except Exception as error:
                if not (lower := self._below(error, asked)):
                    raise
                cause = describe(getattr(error, "inner_exception", error))
                causes |= dict.fromkeys(lower.lacks(self.levels), cause)
                self.levels = lower
            self._apply_levels()
            if draws:
                rng.set_state(draws, self.engine.device)
        for level in self.levels.lacks(asked) if causes else ():  # not for a fault that stays
            say(f"engine: {level}: {causes[level]}")
        self._proven = True
        return outcome

    def _below(self, error: Exception, asked: Levels) -> Levels | None:
        """The levels to try next. After the first step, only the compiler can be to blame."""
        now = self.levels
        compiling = isinstance(error, torch._dynamo.exc.TorchDynamoException)
        if (
            is_out_of_memory(error)
            or isinstance(error, InputError)
            or (self._proven and not compiling)
        ):
            return None
        if now.compiled:
            return replace(now, compiled=False)
        if now.fast_forms:
            return replace(now, fast_forms=False)
        if self.engine.config.precision == "auto" and now.precision != "fp32":
            return replace(asked, precision="fp32")
        return None

    def _settings(self) -> dict[str, Any]:
        parameters = held(self.updater.optimizers.values())
        return {
            "the number of batches in a step": self.updater.batches_in_step,
            "a callback's batch_context": self.runner.extensions.has("batch_context"),
            "a parameter's hook": [_has_any(p, _TENSOR_HOOKS) for p in parameters],
            **addresses(parameters),
        }

    def _obstacle(self) -> str | None:
        """A hook is there to be called, and a replay would not call it."""
        hooked = ["batch_context"] if self.runner.extensions.has("batch_context") else []
        for model in self.runner.models.values():
            modules, parameters = model.named_modules(), model.named_parameters()
            hooked += [n or "the model" for n, m in modules if _has_any(m, _MODULE_HOOKS)]
            hooked += [n for n, p in parameters if _has_any(p, _TENSOR_HOOKS)]
        return f"there is a hook inside the step ({hooked[0]})" if hooked else None


def _has_any(owner: Any, names: tuple[str, ...]) -> bool:
    return any(getattr(owner, name) for name in names)


@contextlib.contextmanager
def _added_at_once(parameters: list[Tensor]) -> Iterator[None]:
    """Gradients made inside join the earlier ones in one kernel, or not at all if that fails."""
    earlier = [(p, p.grad) for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
        pairs = [(old, p.grad) for p, old in earlier if old is not None and p.grad is not None]
        if pairs:
            torch._foreach_add_(*map(list, zip(*pairs, strict=True)))
        earlier = [(p, old) for p, old in earlier if old is not None]
    finally:
        for parameter, old in earlier:
            parameter.grad = old
