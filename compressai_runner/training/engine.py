"""Holds a run's device and precision, and communicates with the other ranks.

Catalyst's engines break on current Accelerate, whose precision is also process-wide and whose
`prepare` pads validation sets with duplicates. So Accelerate only starts the process group here.
By default models are not wrapped in DDP either. Instead, gradients are averaged once for each
optimiser step, which also works with several models, unused parameters, and accumulation.
"""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from catalyst import dl
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parameters_to_vector

from compressai_runner.config.schema import EngineConfig, validate
from compressai_runner.models.weights.state_dicts import unwrap
from compressai_runner.support.devices import choose_device
from compressai_runner.support.errors import InputError, RunError, cause_of
from compressai_runner.training.meters import reduce_totals
from compressai_runner.training.network import connecting_nodes

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
_MESSAGE_BYTES = 250 * 2**20  # as in DistributedDataParallel


def _close_at_exit(group: Any) -> Callable[[], Any]:
    """Destroy a process group when Python exits, and return a weak reference to it.

    A gloo thread that frees a tensor while Python shuts down aborts the process. The threads end
    only with the last reference to their group, which is why the returned one is weak.
    """
    reference = weakref.ref(group)

    def close() -> None:
        if dist.is_initialized() and reference() is not None:
            dist.destroy_process_group(reference())

    atexit.register(close)
    return reference


class Engine(dl.Engine):
    """A Catalyst engine that holds the device and precision, and joins the ranks under torchrun.

    To change how models are spread over the ranks, override `wrap`, and give `train` your engine.

    Args:
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        **settings: The other keys under `engine` in a config, such as `precision`.
    """

    def __init__(self, device: str = "auto", **settings: Any) -> None:
        self.config = config = validate(EngineConfig, {"device": device, **settings}, "engine")
        distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
        local_rank = int(os.environ.get("LOCAL_RANK", "0")) if distributed else None
        self._device = choose_device(config.device, local_rank, "engine.device")
        joined_before = distributed and dist.is_initialized()
        with connecting_nodes(uses_nccl=self._device.type == "cuda"):
            super().__init__(cpu=distributed and self._device.type == "cpu")
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
            if self.num_processes > 1:
                # NCCL's group stays open, since closing it can block on ranks that are at work.
                if not joined_before and dist.get_backend() == "gloo":
                    _close_at_exit(dist.group.WORLD)
                # Flags and objects go through a CPU group, so that they never wait for a GPU.
                self._host_group = _close_at_exit(dist.new_group(backend="gloo"))
        #: `auto` is float32 here. Only the built-in step, known to be safe in half, changes that.
        self.precision = config.precision.replace("auto", "fp32")
        self.grad_scaler = torch.amp.GradScaler(
            self._device.type, enabled=config.precision == "fp16"
        )
        #: Whether every loss given to `backward` in this step was finite; None before the first.
        self.loss_is_finite: Tensor | None = None
        self.finish_gradients: Callable[[], Any] = lambda: None
        #: This rank's weight in `mean_reduce_ddp_metrics`; None while ranks are not in step.
        self.metric_weight: float | None = 1.0

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def half_type(self) -> torch.dtype | None:
        """The dtype that autocast uses, or None in float32."""
        return _HALF.get(self.precision)

    @property
    def use_fp16(self) -> bool:
        """Whether half precision is on.

        Catalyst's AUCCallback needs this, and Accelerate lacks it.
        """
        return self.half_type is not None

    def prepare(self, *objects: Any, **kwargs: Any) -> Any:
        """Move the modules among `objects` to the device. Unlike Accelerate, this wraps nothing."""
        ready = [o.to(self.device) if isinstance(o, nn.Module) else o for o in objects]
        return ready[0] if len(ready) == 1 else tuple(ready)

    def wrap(self, model: nn.Module, name: str) -> nn.Module:
        """Return what training steps call in place of a model. By default, the model itself.

        A wrapper, such as `DistributedDataParallel`, must average the model's gradients over the
        ranks, since the runner then leaves them alone. It must keep the model's own parameters.

        Args:
            model: A model that has parameters to train, on the device.
            name: Its name among the run's models.

        Returns:
            A module that calls `model`, or `model` itself.
        """
        return model

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return unwrap(model)

    def autocast(self, enabled: bool = True) -> torch.autocast:
        # No cache of cast weights: a step may update a model and then use it again.
        enabled = enabled and self.half_type is not None
        return torch.autocast(self.device.type, self.half_type, enabled, cache_enabled=False)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Run the backward pass, with fp16's loss scaling, and note whether the loss is finite."""
        self.note_loss(loss.detach().isfinite().all())
        with self.autocast(enabled=False):
            self.grad_scaler.scale(loss).backward(**kwargs)

    def note_loss(self, finite: Tensor) -> None:
        """Record in `loss_is_finite` whether one more loss of this step was finite."""
        so_far = self.loss_is_finite
        self.loss_is_finite = finite if so_far is None else so_far & finite

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Average the gradients over the ranks, and undo the loss scaling.

        Accelerate's `clip_grad_norm_` calls this too, and so clips the true gradients.
        """
        self.finish_gradients()

    def any_rank(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank. Every rank must call this."""
        if self.num_processes == 1:
            return flag
        count = torch.tensor([int(flag)])
        dist.all_reduce(count, group=self._host_group())
        return bool(count)

    def from_all_ranks(self, value: Any) -> list[Any]:
        """Return each rank's `value`, in rank order. Every rank must call this."""
        if self.num_processes == 1:
            return [value]
        values: list[Any] = [None] * self.num_processes
        dist.all_gather_object(values, value, group=self._host_group())
        return values

    def from_main(self, value: Any) -> Any:
        """Return the main rank's `value`. Every rank must call this."""
        values = [value]
        if self.num_processes > 1:
            dist.broadcast_object_list(values, src=0, group=self._host_group())
        return values[0]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all, so that none is left waiting."""
        try:
            yield
        except Exception as error:
            self.any_rank(True)
            self.from_all_ranks((isinstance(error, InputError), cause_of(error)))
            raise
        if self.any_rank(False):
            is_input, text = next(filter(None, self.from_all_ranks(None)))
            raise InputError(text) if is_input else RunError(text)

    def mean_reduce_ddp_metrics(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Average metrics over the ranks, weighted by each rank's `metric_weight`."""
        if self.num_processes == 1 or self.metric_weight is None:
            return metrics
        weight = self.metric_weight
        totals = {k: (float(v) * weight, weight) for k, v in metrics.items()} if weight else {}
        summed = reduce_totals(self.from_all_ranks(totals))
        return {name: total / n for name, (total, n) in summed.items()}

    @torch.no_grad()
    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors in place with the main rank's values. Every rank must call this.

        Args:
            tensors: The same ones on every rank, in the same order.
        """
        if self.num_processes > 1 and (ready := [each for each in tensors if not is_lazy(each)]):
            assert dist.group.WORLD is not None
            dist._broadcast_coalesced(dist.group.WORLD, ready, _MESSAGE_BYTES, 0)  # noqa: SLF001

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        """Average a tensor over the ranks in place, on the device. Every rank must call this."""
        if self.num_processes > 1:
            dist.all_reduce(tensor)
            tensor.div_(self.num_processes)
        return tensor

    @torch.no_grad()
    def average_gradients(self, parameters: list[Tensor], finite: Tensor) -> Tensor:
        """Average the gradients over the ranks, and return whether `finite` is true on all.

        Both go in a single all-reduce.
        """
        if self.num_processes == 1:
            return finite
        # Ranks may have used different parameters, so an absent gradient is sent as zeros.
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = parameters_to_vector([*(g.contiguous() for g in gradients), (~finite).float()])
        *parts, failures = self.mean_over_ranks(flat).split([*map(torch.numel, gradients), 1])
        shaped = [part.view(p.shape) for part, p in zip(parts, parameters, strict=True)]
        if gradients:
            torch._foreach_copy_(gradients, shaped)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return failures[0] == 0


def build_engine(spec: Any, cpu: bool = False, fp16: bool = False) -> Engine:
    """Return an `Engine`, given one, its arguments, a device's name or a stock Catalyst engine."""
    if isinstance(spec, Engine):
        return spec
    if isinstance(spec, dl.DistributedDataParallelEngine | dl.DataParallelEngine):
        raise InputError(
            "for several GPUs, leave it out and start the script by torchrun. To wrap the models "
            "yourself, override `wrap` in a subclass of compressai_runner.Engine.",
            "engine",
        )
    if isinstance(spec, dl.Engine):
        spec = {"device": spec.device.type, "precision": spec.mixed_precision.replace("no", "fp32")}
    elif isinstance(spec, str | torch.device):
        spec = {"device": str(spec)}
    implied = {"device": "cpu" if cpu else "auto", "precision": "fp16" if fp16 else "auto"}
    return Engine(**implied | (spec or {}))
