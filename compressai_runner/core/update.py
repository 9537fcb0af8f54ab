"""All that happens around `optimizer.step()`: averaging, unscaling, clipping, skipping."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten_with_path

from compressai_runner.core.engine import Engine
from compressai_runner.support.errors import InputError, suggest


class Updater:
    """Applies the same rules to our own updates and to a stock callback's `optimizer.step()`."""

    def __init__(
        self,
        engine: Engine,
        models: Iterable[nn.Module],
        optimizers: Mapping[str, Optimizer],
        clips: Mapping[str, float],
    ) -> None:
        # A forward pass changes their statistics, so a skipped step must put those back too.
        self._norms = [m for model in models for m in model.modules() if hasattr(m, "running_mean")]
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self.engine = engine
        self.optimizers = optimizers
        self.clips = clips
        #: Counters stay on the device, so that keeping them never waits for it.
        self.skipped = torch.zeros((), dtype=torch.int64, device=engine.device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self.has_ever_stepped = False
        self._true = torch.ones((), dtype=torch.bool, device=engine.device)
        self._step_was_good: Tensor | None = None
        self._unscaled: set[str] = set()  # since the scaler's last update
        self._ready: set[str] = set()  # whose gradients are true, and not yet used
        engine.finish_gradients = self._finish_gradients
        self._own_step = False
        self._batches_in_step = 1
        self._last_batch = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Guard the calls of `optimizer.step()` that others make."""
        with contextlib.ExitStack() as hooks:
            for name in self.optimizers:
                self._watch(name, hooks)
            yield

    def _watch(self, name: str, hooks: contextlib.ExitStack) -> None:
        undo = contextlib.ExitStack()

        def before(*args: Any) -> None:
            if not self._own_step:
                if not self._last_batch:
                    message = "the optimiser is stepped at every batch. Call runner.update(loss)"
                    raise InputError(f"{message}, or accumulate in your own code.", "accumulate")
                undo.enter_context(self._undone_unless(self._prepare([name]), [name]))

        hooks.enter_context(self.optimizers[name].register_step_pre_hook(before))
        hooks.enter_context(self.optimizers[name].register_step_post_hook(lambda *_: undo.close()))

    def start_batch(self, index: int, count: int) -> None:
        """The next batch is number `index` of the `count` that make one step."""
        self._batches_in_step, self._last_batch = count, index == count - 1
        if index == 0:
            self.engine.loss_is_finite = None
            buffers = [b for norm in self._norms for b in norm.buffers() if not is_lazy(b)]
            self._statistics = [(buffer, buffer.clone()) for buffer in buffers]

    @property
    def in_mid_step(self) -> bool:
        """Whether an optimiser has moved since the last step ended."""
        return self._step_was_good is not None

    def update(self, loss: Tensor, names: Sequence[str]) -> None:
        names = list(names or self.optimizers)
        for name in names or ["net"]:
            if name not in self.optimizers:
                raise InputError(
                    f"there is no optimiser '{name}'. {suggest(name, self.optimizers)}"
                )
        if not (parameters := self._parameters(names)):
            raise InputError(f"all that {' and '.join(names)} would train is frozen.", "freeze")
        # Naming the inputs keeps a generator's loss out of its critic's gradients.
        self.engine.backward(loss / self._batches_in_step, inputs=parameters)
        if not self._last_batch:
            return
        with self.engine.autocast(enabled=False):
            good = self._prepare(names)
            if good.is_cuda or good:  # reading a CPU tensor waits for nothing
                self._step(good, names)
        for name in names:
            self.optimizers[name].zero_grad()

    def end_step(self) -> None:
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

    def _step(self, good: Tensor, names: list[str]) -> None:
        self._own_step = True
        try:
            with self._undone_unless(good, names):
                for name in names:
                    self.optimizers[name].step()
        finally:
            self._own_step = False

    def _parameters(self, names: list[str]) -> list[Tensor]:
        return [p for p in _held([self.optimizers[name] for name in names]) if p.requires_grad]

    def _dense(self, names: list[str]) -> list[Any]:
        return [p for p in self._parameters(names) if p.grad is not None and not p.grad.is_sparse]

    def _finish_gradients(self, names: Sequence[str] = ()) -> Tensor:
        """Average and unscale them. Returns whether the loss was finite on all ranks."""
        names = list(names or self.optimizers)
        finite = self.engine.loss_is_finite
        scaled = finite is not None and self.engine.grad_scaler.is_enabled()
        good = self._true if finite is None else finite
        good = self.engine.average_gradients(self._parameters(names), good)
        waiting = [name for name in names if name not in self._ready and self._dense([name])]
        if self._unscaled.intersection(waiting):
            self._update_scale()
        for name in waiting if scaled else ():
            self.engine.grad_scaler.unscale_(self.optimizers[name])
            self._unscaled.add(name)
        self._ready.update(waiting)
        return good

    def _prepare(self, names: list[str]) -> Tensor:
        """Make the gradients ready. Returns whether they and the loss are finite on all ranks."""
        good = self._finish_gradients(names)
        self._ready.difference_update(names)
        for name in names:
            if not (parameters := self._dense([name])):
                continue
            norm = get_total_norm([p.grad for p in parameters])
            good = good & norm.isfinite()
            if self.clips.get(name):
                clip_grads_with_norm_(parameters, self.clips[name], norm)
        self._step_was_good = good if self._step_was_good is None else self._step_was_good & good
        return good

    def _update_scale(self) -> None:
        self.engine.grad_scaler.update()
        self._unscaled.clear()

    @contextlib.contextmanager
    def _undone_unless(self, good: Tensor, names: list[str]) -> Iterator[None]:
        if good.is_cpu and good:
            yield
            return
        with undone_unless(good, [self.optimizers[name] for name in names]):
            yield

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": int(self.skipped),
            "skipped_in_a_row": int(self.skipped_in_a_row),
            "scaler": self.engine.grad_scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skipped.fill_(state["skipped"])
        self.skipped_in_a_row.fill_(state["skipped_in_a_row"])
        if state["scaler"]:
            self.engine.grad_scaler.load_state_dict(state["scaler"])


@contextlib.contextmanager
def undone_unless(good: Tensor, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Take back the optimiser steps made inside if `good` is false, without ever reading it.

    A bad step runs on zero gradients, so all stays finite, and `new * good + old * bad` then picks
    one of the two exactly. This works for any optimiser; counters that it keeps on the host go on.
    """
    keep = good.float()
    with torch.no_grad():
        gradients = [p.grad for p in _held(optimizers) if p.grad is not None]
        for gradient in gradients:
            gradient.nan_to_num_(0.0, 0.0, 0.0)
        if gradients:
            torch._foreach_mul_(gradients, keep)
        before = _tensors(optimizers, good.device)
        old = dict(zip(before, torch._foreach_mul(list(before.values()), 1 - keep), strict=True))
    yield
    with torch.no_grad():
        after = _tensors(optimizers, good.device)
        paths = [path for path in old if path in after and after[path].shape == old[path].shape]
        torch._foreach_mul_([after[path] for path in paths], keep)
        torch._foreach_add_([after[path] for path in paths], [old[path] for path in paths])


def _held(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Each parameter once, even if two optimisers hold it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return list({p: None for group in groups for p in group["params"]})


def _tensors(optimizers: Sequence[Optimizer], device: torch.device) -> dict[Any, Tensor]:
    """Weights and optimiser state, by their place: a step may replace a tensor with a new one."""
    states = [{id(p): state for p, state in o.state.items()} for o in optimizers]
    leaves, _ = tree_flatten_with_path([_held(optimizers), states])
    return {
        path: leaf
        for path, leaf in leaves
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.device == device
    }
