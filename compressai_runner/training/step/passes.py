"""The forward and backward pass of a task, under any choice of speed-ups."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from compressai_runner.models.entropy import float32_entropy_models
from compressai_runner.models.reentrant import gradients_dropped, is_reentrant
from compressai_runner.models.speed.fast import fast_forms
from compressai_runner.models.video.interface import is_video_model
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.support.patching import patched
from compressai_runner.training.components import Components
from compressai_runner.training.step.speedups import Speedups
from compressai_runner.training.wrapping import as_one_call

Metrics = dict[str, Any]


class Passes:
    """Runs a task's forward and backward pass under the chosen speed-ups.

    Training and the check of the speed-ups both use it, so they run the same code.
    """

    def __init__(self, components: Components, task: Any) -> None:
        self.components, self.engine, self.task = components, components.engine, task
        self._patches = contextlib.ExitStack()
        self._patched_for: tuple[str, bool] | None = None
        self._compiled: Callable[[Any], Metrics] | None = None
        self._loss: Callable[[Any], Metrics] = task.loss
        self._reentrant: bool | None = None

    @property
    def owners(self) -> list[Any]:
        """The objects whose state a pass reads, and may change."""
        return [self.task, *self.components.models.values()]

    def parameter_names(self) -> dict[Tensor, str]:
        return {parameter: name for name, parameter in self.components.named_parameters().items()}

    def use(self, speedups: Speedups) -> None:
        """Switch to these speed-ups. Compiled code is kept as long as only `compile` changes."""
        if self._patched_for != (speedups.precision, speedups.fast_layers):
            self.close()
            self._patched_for = speedups.precision, speedups.fast_layers
            enter, models = self._patches.enter_context, self.components.models.values()
            enter(patched(self.engine, "precision", speedups.precision))
            if speedups.fast_layers:
                enter(fast_forms(models))
            if self.engine.half_type:
                enter(float32_entropy_models(models, self.engine.device.type))
        if speedups.compile and not self._compiled:
            self._compiled = self._compile()
        self._loss = self._compiled if speedups.compile and self._compiled else self.task.loss
        self._reentrant = None

    def close(self) -> None:
        """Undo the speed-ups, which restores the models' own layers and drops the compiled code."""
        self._patches.close()
        self._patched_for = self._compiled = None
        self._loss = self.task.loss

    def _compile(self) -> Callable[[Any], Metrics]:
        from compressai_runner.training.step import random_order  # a slow import

        enter = self._patches.enter_context
        inductor = importlib.import_module("torch._inductor.config")
        autograd = importlib.import_module("torch._functorch.config")
        # By default, compiled code would not notice a hook that is added later.
        enter(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))  # noqa: SLF001
        # The backward pass runs outside autocast, and by default would be traced inside it.
        enter(autograd.patch(backward_pass_autocast="off"))
        # The compiler's own random numbers differ from eager torch's, so could not be compared.
        enter(inductor.patch(random_order.eager_random_numbers()))
        if self.engine.device.type == "cpu":
            # It would make all convolutions channels_last, where a strided 1x1 one crashes.
            enter(inductor.patch(layout_optimization=False))
        # Without this, the ninth run in a process would find the compiler's cache full.
        method = getattr(self.task, name := self.task.compiled_method)
        self._patches.callback(torch._dynamo.eval_frame.remove_from_cache, method)  # noqa: SLF001
        # A seeded run sets cuDNN's switch. Without this one, the compiler would time several forms
        # of each sum, which round differently. It cannot be patched, since tracing resets it.
        options: dict[str, Any] = {"deterministic": torch.backends.cudnn.deterministic}
        compiled = torch.compile(method, dynamic=False, options=options)

        def loss(batch: Any) -> Metrics:
            with patched(self.task, name, compiled):
                return self.task.loss(batch)

        return loss

    def run(
        self, batch: Any, parameters: list[Tensor], scale: Callable[[Tensor], Tensor]
    ) -> tuple[Metrics, Tensor]:
        """Add the gradients of `scale(loss)` to those of `parameters`.

        Returns the batch's metrics, and whether its loss is finite.
        """
        with self.engine.autocast():
            model = self.components.main_model
            if model in self.components.updater.wrappers and is_video_model(model):
                metrics = as_one_call(model, self._loss, batch)
            else:
                metrics = self._loss(batch)
        # One backward pass serves all the losses, since their parameters are disjoint.
        first, *others = names = self.task.minimised
        if missing := [name for name in names if name not in metrics and name != "aux_loss"]:
            cure = suggest(missing[0], metrics)
            raise InputError(f"its loss() returns no '{missing[0]}' to minimise. {cure}", "task")
        total = sum((metrics.get(name, 0) for name in others), metrics[first])
        with _added_at_once(parameters), self.engine.autocast(enabled=False):
            self._backward(scale(total), parameters)
        return tree_map_only(Tensor, Tensor.detach, metrics), total.isfinite().all()

    def _backward(self, loss: Tensor, parameters: list[Tensor]) -> None:
        if self._reentrant is None:
            self._reentrant = is_reentrant(loss)
        if not self._reentrant:
            loss.backward(inputs=parameters)
            return
        everything = {p for model in self.components.models.values() for p in model.parameters()}
        with gradients_dropped(everything.difference(parameters)):
            loss.backward()


@contextlib.contextmanager
def _added_at_once(parameters: list[Tensor]) -> Iterator[None]:
    """Add the block's gradients to the earlier ones in one kernel, or drop them if it raises."""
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
