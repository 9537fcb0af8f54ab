"""Replays the update as a CUDA graph: clipping, the check for NaN, and the optimisers' steps."""

from typing import Any

import torch
from torch import Tensor

from compressai_runner.optim import stepping
from compressai_runner.training.step.cuda_graph import CudaGraphs
from compressai_runner.training.step.replay import Replayed
from compressai_runner.training.updater import Updater

# `lr` reaches the graph through a tensor, and `step` is SOAP's count on the host.
_NOT_BAKED_IN = ("params", "lr", "step", "updates")


class ReplayedUpdate:
    """Runs `Updater.clip_and_step` for all the optimisers, as a CUDA graph where it can."""

    def __init__(self, updater: Updater, graphs: CudaGraphs | None) -> None:
        self.updater = updater
        self._optimizers = list(updater.optimizers.values())
        self._on_device = all(map(stepping.stays_on_device, self._optimizers))
        self._rates = torch.zeros(0, device=updater.engine.device)
        self.replayed = Replayed(
            "the update",
            self._clip_and_step,
            graphs,
            roots=lambda: {f"optimizers.{n}": o.state for n, o in updater.optimizers.items()},
            settings=self._settings,
            obstacle=self._obstacle,
            writes=self._writes,
        )

    def __call__(self, finite: Tensor, recheck: bool) -> Tensor:
        if not self._on_device:
            return self.replayed(finite)
        groups = self._groups()
        if len(groups) != len(self._rates):
            self._rates = self._rates.new_zeros(len(groups))
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])
        good = self.replayed(finite, recheck=recheck)
        stepping.update_preconditioner(self._optimizers, good)
        return good

    def _clip_and_step(self, finite: Tensor) -> Tensor:
        names = list(self.updater.optimizers)
        if not self._on_device:
            return self.updater.clip_and_step(finite, names)
        with stepping.capturable(self._optimizers, self._rates):
            return self.updater.clip_and_step(finite, names, may_read=False)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _writes(self) -> list[tuple[str, Tensor]]:
        """List what changes besides optimiser state: weights, gradients and SOAP's count."""
        parameters = stepping.held(self._optimizers)
        return [
            *(("the weights", p) for p in parameters),
            *(("the gradients", p.grad) for p in parameters if p.grad is not None),
            *(("the count of updates", g["updates"]) for g in self._groups() if "updates" in g),
        ]

    def _settings(self) -> dict[str, Any]:
        baked = [{k: v for k, v in g.items() if k not in _NOT_BAKED_IN} for g in self._groups()]
        return {
            "an optimiser's setting": repr([baked, self.updater.clips]),
            "an optimiser's state": [id(optimizer.state) for optimizer in self._optimizers],
            "an optimiser's hook": self._hooked(),
            **addresses(stepping.held(self._optimizers)),
        }

    def _hooked(self) -> list[str]:
        return [
            name
            for name, each in self.updater.optimizers.items()
            # The updater has one of each kind, which do nothing in its own steps.
            if len(each._optimizer_step_pre_hooks) > 1 or len(each._optimizer_step_post_hooks) > 1  # noqa: SLF001
        ]

    def _obstacle(self) -> str | None:
        for name, optimizer in self.updater.optimizers.items():
            if not stepping.stays_on_device(optimizer):
                return f"optimizers.{name} is not soap, adam or adamw"
        return next((f"there is a hook on optimizers.{name}" for name in self._hooked()), None)


def addresses(parameters: list[Tensor]) -> dict[str, Any]:
    """Return the addresses of the parameters and their gradients, which a graph relies on."""
    return {
        "a parameter": [p.data_ptr() for p in parameters],
        "a gradient": [
            None if p.grad is None or p.grad.is_sparse else p.grad.data_ptr() for p in parameters
        ],
    }
