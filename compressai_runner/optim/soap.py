"""SOAP: Adam in the eigenbasis of each axis's gradient covariance (Vyas et al., arXiv 2409.11321).

It takes the steps of pytorch-optimizer's SOAP and loads its state, and the tests compare the two.
That one counts steps on the host and replaces its tensors, so a CUDA graph cannot replay it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compressai_runner.optim.eigenbases import Eigenbases, first_state
from compressai_runner.support.errors import InputError

Group = dict[str, Any]


class SOAP(torch.optim.Optimizer):
    """The SOAP optimiser, written so that a CUDA graph can replay its step.

    Once every parameter has had its first gradient, a step never waits to read a value from the
    GPU. If the parameter groups are marked `capturable`, `step` does only the part that a graph can
    replay, and the caller must call `update_preconditioner` after each step.
    """

    #: As in torch's fused optimisers: while this is 1, a step changes nothing.
    found_inf: Tensor | None = None

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
        precondition_frequency: int,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 to under 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "eps": 1e-8}
        super().__init__(params, defaults | {"precondition_frequency": precondition_frequency})
        self._packs: dict[int, list[_Pack]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._packs = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure and closure()
        for number, group in enumerate(self.param_groups):
            self._advance(group, self._packs_of(number))
        if not self.param_groups[0].get("capturable"):
            self.update_preconditioner()
        return loss

    @torch.no_grad()
    def update_preconditioner(self) -> None:
        """Initialise the eigenbases of new parameters, and update the others when they are due.

        They are due every `precondition_frequency` steps. This is the part of a step that the host
        controls, so a CUDA graph cannot replay it.
        """
        skip = self.found_inf
        for number, group in enumerate(self.param_groups):
            new = [p for p in group["params"] if p.grad is not None and not self.state.get(p)]
            if skip is not None and (new or skip.is_cpu) and skip:
                return
            # `step` counts calls. `updates` is on the device, and leaves out the skipped ones.
            done = group.setdefault("step", 0)
            group["step"] += 1
            if done and done % group["precondition_frequency"] == 0:
                for pack in self._packs.get(number, ()):
                    pack.renew()
            for parameter in new:
                if parameter.grad.is_sparse or parameter.is_complex():
                    raise InputError("SOAP takes no sparse or complex gradients. Use adam.")
                self.state[parameter] = first_state(parameter.grad, 1 - group["betas"][1])

    def _packs_of(self, number: int) -> list["_Pack"]:
        group = self.param_groups[number]
        active = [p for p in group["params"] if p.grad is not None and self.state.get(p)]
        packs = self._packs.get(number, [])
        if {id(p) for pack in packs for p in pack.parameters} != set(map(id, active)):
            active.sort(key=lambda p: (_device_and_dtype(p), p.shape))
            packs = [
                _Pack(list(some), self.state)
                for _, some in itertools.groupby(active, _device_and_dtype)
            ]
            self._packs[number] = packs
            # pytorch-optimizer's state has only `step`, and its first step makes no update.
            updates = float(group.get("updates", group["step"] - 1))
            device = group["params"][0].device
            group["updates"] = torch.tensor(updates, dtype=torch.float64, device=device)
        return packs

    def _advance(self, group: Group, packs: list["_Pack"]) -> None:
        if not packs:
            return
        updates, (beta1, beta2) = group["updates"], group["betas"]
        skip = self.found_inf
        keep = torch.ones_like(updates) if skip is None else 1 - skip.double()
        count = updates.add_(keep).clamp(min=1)
        rate = keep * group["lr"]
        size = rate * (1 - beta2**count).sqrt() / (1 - beta1**count)
        scalars = torch.stack([keep, keep * (1 - beta1), keep * (1 - beta2), size, rate])
        for pack in packs:
            pack.advance(scalars.to(pack.momentum), group["eps"], group["weight_decay"])


def _device_and_dtype(parameter: Tensor) -> str:
    return f"{parameter.device} {parameter.dtype}"


class _Pack:
    """Holds several parameters' state in flat tensors, and makes their `state` entries views.

    A codec has dozens of small tensors, and launching kernels for each takes longer than the work.
    """

    def __init__(self, parameters: list[Tensor], state: dict[Tensor, Any]) -> None:
        self.parameters = parameters
        states = [state[p] for p in parameters]
        # Keeping the momentum in the eigenbases saves one of a step's three rotations.
        for state in states:
            if "exp_avg" in state:
                state["rotated_avg"] = Eigenbases([state]).rotate(state.pop("exp_avg").flatten())
        self.momentum = self._gather(states, "rotated_avg")
        self.variance = self._gather(states, "exp_avg_sq")
        self.bases = Eigenbases(states)

    def _gather(self, states: list[dict[str, Any]], key: str) -> Tensor:
        flat = torch.cat([state[key].reshape(-1) for state in states])
        for state, view in zip(states, self._views(flat), strict=True):
            state[key] = view
        return flat

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([p.numel() for p in self.parameters])
        return [part.view(p.shape) for part, p in zip(parts, self.parameters, strict=True)]

    def advance(self, scalars: Tensor, eps: float, weight_decay: float) -> None:
        keep, weight1, weight2, size, rate = scalars  # all 0 in a skipped step
        gradient = torch.cat([p.grad.reshape(-1) for p in self.parameters])  # type: ignore[union-attr]
        gradient.masked_fill_(keep == 0, 0)
        rotated = self.bases.rotate(gradient)
        self.momentum.lerp_(rotated, weight1)
        self.variance.lerp_(rotated.square_(), weight2)
        update = self.momentum / torch.sqrt(self.variance, out=rotated).add_(eps)
        update = self.bases.rotate(update, back=True).mul_(size)
        torch._foreach_sub_(self.parameters, self._views(update))
        if weight_decay:
            torch._foreach_mul_(self.parameters, 1 - rate * weight_decay)
        self.bases.observe(gradient, weight2)

    def renew(self) -> None:
        momentum = self.bases.rotate(self.momentum, back=True)
        self.bases.renew(self.variance)
        self.momentum.copy_(self.bases.rotate(momentum))
