"""Does the work around `optimizer.step()`: averaging, unscaling, clipping and skipping on NaN."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from compressai_runner.optim.stepping import held, skipped_unless
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.training.engine import Engine


class Updater:
    """Steps the optimisers, with averaging over ranks, loss scaling, clipping and a check for NaN.

    The same rules apply to `runner.update` and to a stock callback's `optimizer.step()`.

    After each step, every rank takes the main one's weights. Equal gradients are not enough: unlike
    machines round differently, and an optimiser such as SOAP magnifies that. So only the main
    rank's optimiser state counts, which is also the one in a checkpoint.
    """

    def __init__(
        self,
        engine: Engine,
        models: Iterable[nn.Module],
        optimizers: Mapping[str, Optimizer],
        clips: Mapping[str, float],
        wrappers: Mapping[nn.Module, nn.Module],
    ) -> None:
        # A forward pass changes norm layers' statistics, so a skipped step must restore those too.
        self._norms = [m for model in models for m in model.modules() if hasattr(m, "running_mean")]
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self.engine = engine
        self.optimizers = optimizers
        self.clips = clips
        #: The engine's wrappers, by model. They average their models' gradients themselves.
        self.wrappers = wrappers
        self._wrapped = {p for model in wrappers for p in model.parameters()}
        #: Counters stay on the device, so that keeping them never waits for it.
        self.skipped = torch.zeros((), dtype=torch.int64, device=engine.device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self.has_ever_stepped = False
        #: What rollbacks have made of the learning rates. Schedulers never see it.
        self.lr_factor = 1.0
        self._true = torch.ones((), dtype=torch.bool, device=engine.device)
        self._step_was_good: Tensor | None = None
        self._unscaled: set[str] = set()  # since the scaler's last update
        self._ready: set[str] = set()  # gradients averaged and unscaled, but not yet used
        engine.finish_gradients = self._finish_gradients
        self._own_step = False
        self.batches_in_step = 1
        self._last_batch = True

    @contextlib.contextmanager
    def guarding_optimizers(self) -> Iterator[None]:
        """Apply the same rules to any direct call of `optimizer.step()` inside the block."""
        with contextlib.ExitStack() as hooks:
            for name in self.optimizers:
                self._guard_step(name, hooks)
            yield

    def _guard_step(self, name: str, hooks: contextlib.ExitStack) -> None:
        undo = contextlib.ExitStack()

        def before(*args: Any) -> None:
            if not self._own_step:
                if not self._last_batch:
                    message = "the optimiser is stepped at every batch. Call runner.update(loss)"
                    raise InputError(f"{message}, or accumulate in your own code.", "accumulate")
                undo.callback(self.engine.copy_from_main, self._parameters([name]))
                undo.enter_context(self._guard(self._prepare([name]), [name]))
                undo.enter_context(self._with_lr_factor([name]))

        hooks.enter_context(self.optimizers[name].register_step_pre_hook(before))
        hooks.enter_context(self.optimizers[name].register_step_post_hook(lambda *_: undo.close()))

    def start_batch(self, index: int, count: int) -> None:
        """Note that the next batch is number `index` of the `count` that make one step."""
        self.batches_in_step, self._last_batch = count, index == count - 1
        if index == 0:
            self.engine.loss_is_finite = None
            buffers = [b for norm in self._norms for b in norm.buffers() if not is_lazy(b)]
            self._statistics = [(buffer, buffer.clone()) for buffer in buffers]

    @property
    def in_mid_step(self) -> bool:
        """Whether an optimiser has been stepped since the last `end_step`."""
        return self._step_was_good is not None

    def update(self, loss: Tensor, names: Sequence[str]) -> None:
        """Backpropagate a loss and, after a step's last batch, step these optimisers (or all)."""
        names = list(names or self.optimizers)
        # Naming the inputs keeps a generator's loss out of its critic's gradients.
        self.engine.backward(loss / self.batches_in_step, inputs=self.trained_by(names))
        self.apply(names)

    def trained_by(self, names: list[str]) -> list[Tensor]:
        """Return these optimisers' trainable parameters. Raise `InputError` if there are none."""
        for name in names or ["net"]:
            if name not in self.optimizers:
                raise InputError(
                    f"there is no optimiser '{name}'. {suggest(name, self.optimizers)}"
                )
        if not (parameters := self._parameters(names)):
            raise InputError(f"all that {' and '.join(names)} would train is frozen.", "freeze")
        return parameters

    def apply(self, names: list[str], replay: Callable[[Tensor], Tensor] | None = None) -> None:
        """Step the optimisers and clear the gradients, if this is a step's last batch.

        If `replay` is given, it is called instead of `clip_and_step`.
        """
        if not self._last_batch:
            return
        with self.engine.autocast(enabled=False), self._with_lr_factor(names):
            finite = self._finish_gradients(names)
            self._conclude(replay(finite) if replay else self.clip_and_step(finite, names), names)
        self.engine.copy_from_main(self._parameters(names))
        optimizers = [self.optimizers[name] for name in names]
        if replay is None:
            for optimizer in optimizers:
                optimizer.zero_grad()
        elif gradients := [p.grad for p in held(optimizers) if p.grad is not None]:
            torch._foreach_zero_(gradients)  # a CUDA graph needs them at fixed addresses

    def clip_and_step(self, finite: Tensor, names: list[str], may_read: bool = True) -> Tensor:
        """Clip and step, unless the loss or a gradient is not finite. Return whether all were."""
        good = self._clip(finite, names)
        if may_read and good.is_cpu and not good:  # reading a CPU tensor waits for nothing
            return good
        self._own_step = True
        try:
            with self._guard(good, names, may_read):
                for name in names:
                    self.optimizers[name].step()
        finally:
            self._own_step = False
        return good

    def end_step(self) -> None:
        """Update the loss scale. If the step was skipped, count it and restore norm statistics."""
        self._ready.clear()
        if self._unscaled:
            self._update_scale()
        if self._step_was_good is not None:
            bad, self._step_was_good = ~self._step_was_good, None
            for buffer, before in self._statistics:
                buffer.copy_(torch.where(bad, before, buffer))
            self.skipped += bad
            self.skipped_in_a_row.add_(1).mul_(bad)
            self.has_ever_stepped = True

    @contextlib.contextmanager
    def _with_lr_factor(self, names: list[str]) -> Iterator[None]:
        groups = [group for name in names for group in self.optimizers[name].param_groups]
        rates = [
            (group, group["lr"]) for group in groups if self.lr_factor != 1 and group.get("lr")
        ]
        for group, rate in rates:
            group["lr"] = rate * self.lr_factor
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def _parameters(self, names: list[str]) -> list[Tensor]:
        return [p for p in held([self.optimizers[name] for name in names]) if p.requires_grad]

    def _dense(self, names: list[str]) -> list[Any]:
        return [p for p in self._parameters(names) if p.grad is not None and not p.grad.is_sparse]

    def _finish_gradients(self, names: Sequence[str] = ()) -> Tensor:
        """Average and unscale the gradients. Return whether the loss was finite on all ranks."""
        names = list(names or self.optimizers)
        finite = self.engine.loss_is_finite
        scaled = finite is not None and self.engine.grad_scaler.is_enabled()
        good = self._true if finite is None else finite
        ours = [p for p in self._parameters(names) if p not in self._wrapped]
        good = self.engine.average_gradients(ours, good)
        waiting = [name for name in names if name not in self._ready and self._dense([name])]
        if self._unscaled.intersection(waiting):
            self._update_scale()
        if scaled:
            for name in waiting:
                self.engine.grad_scaler.unscale_(self.optimizers[name])
            self._unscaled.update(waiting)
        self._ready.update(waiting)
        return good

    def _prepare(self, names: list[str]) -> Tensor:
        """Average, unscale and clip the gradients. Return whether they and the loss are finite."""
        good = self._clip(self._finish_gradients(names), names)
        self._conclude(good, names)
        return good

    def _clip(self, good: Tensor, names: list[str]) -> Tensor:
        for name in names:
            if not (parameters := self._dense([name])):
                continue
            norm = get_total_norm([p.grad for p in parameters])
            good = good & norm.isfinite()
            if self.clips.get(name):
                clip_grads_with_norm_(parameters, self.clips[name], norm)
        return good

    def _conclude(self, good: Tensor, names: list[str]) -> None:
        self._ready.difference_update(names)
        self._step_was_good = good if self._step_was_good is None else self._step_was_good & good

    def _update_scale(self) -> None:
        self.engine.grad_scaler.update()
        self._unscaled.clear()

    def _guard(self, good: Tensor, names: list[str], may_read: bool = True) -> Any:
        if may_read and good.is_cpu and good:
            return contextlib.nullcontext()
        return skipped_unless(good, [self.optimizers[name] for name in names])

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": int(self.skipped),
            "skipped_in_a_row": int(self.skipped_in_a_row),
            "lr_factor": self.lr_factor,
            "scaler": self.engine.grad_scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped.fill_(state["skipped"])
        self.skipped_in_a_row.fill_(state["skipped_in_a_row"])
        self.lr_factor = state.get("lr_factor", 1.0)
        if state["scaler"]:
            self.engine.grad_scaler.load_state_dict(state["scaler"])
