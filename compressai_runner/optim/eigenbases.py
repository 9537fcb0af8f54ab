"""The covariances and eigenbases that SOAP keeps for each axis of each parameter.

In a parameter's state, `GG` and `Q` list them by axis, with [] for an axis that has none.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compressai_runner.support.products import times_transposed
from compressai_runner.support.tf32 import without_tf32

_MAX_SIDE = 10_000
_MAX_KERNEL_AREA = 64


def _axes(shape: torch.Size) -> list[int]:
    return [axis for axis, side in enumerate(shape) if len(shape) > 1 and 1 < side <= _MAX_SIDE]


def _covariance(stack: Tensor, axis: int) -> Tensor:
    """Return the covariance along one axis, for each tensor in the stack."""
    rows = stack.movedim(axis + 1, 1).flatten(2)
    return times_transposed(rows, rows)


def first_state(gradient: Tensor, weight: float) -> dict[str, Any]:
    """Return a parameter's initial SOAP state, with eigenbases from its first gradient."""
    state: dict[str, Any] = {
        key: gradient.new_zeros(gradient.shape) for key in ("exp_avg", "exp_avg_sq")
    }
    state |= {key: [[] for _ in gradient.shape] for key in ("GG", "Q")}
    for axis in _axes(gradient.shape):
        state["GG"][axis] = covariance = weight * _covariance(gradient[None], axis)[0]
        # This runs only once, so it can use float64 on the CPU, which converges on any input.
        state["Q"][axis] = torch.linalg.eigh(covariance.cpu().double())[1].flip(1).to(gradient)
    return state


@dataclass
class _Bucket:
    """A group of parameters of the same shape.

    For each axis, `rows` is the slice that their matrices take in the pool for that axis's size.
    """

    shape: torch.Size
    count: int
    rows: dict[int, slice] = field(default_factory=dict)

    @property
    def has_kernel(self) -> bool:
        """Return whether these are conv weights whose two kernel axes are handled as one.

        Matrix products along an axis of size 3 or 5 are slow.
        """
        planar = len(self.shape) == 4 and {2, 3} <= self.rows.keys()
        return planar and math.prod(self.shape[2:]) <= _MAX_KERNEL_AREA


class Eigenbases:
    """The covariances and eigenbases of parameters that are concatenated in a flat tensor.

    The parameters must be sorted by shape. Matrices of the same size are stacked in one pool, so
    one batched product serves all parameters of a shape, and one factorisation all axes of a size.
    """

    def __init__(self, states: list[dict[str, Any]]) -> None:
        self._buckets: list[_Bucket] = []
        members: dict[int, list[tuple[dict[str, Any], int]]] = defaultdict(list)
        for shape, same in itertools.groupby(states, lambda state: state["exp_avg_sq"].shape):
            alike = list(same)
            self._buckets.append(bucket := _Bucket(shape, len(alike)))
            for axis in _axes(shape):
                pool = members[shape[axis]]
                bucket.rows[axis] = slice(len(pool), len(pool) + len(alike))
                pool += [(state, axis) for state in alike]
        self._covariances = {side: _pool(pool, "GG") for side, pool in members.items()}
        self._bases = {side: _pool(pool, "Q") for side, pool in members.items()}

    def _stacks(self, flat: Tensor) -> list[tuple[_Bucket, Tensor]]:
        parts = flat.split([b.count * math.prod(b.shape) for b in self._buckets])
        return [
            (b, part.view(b.count, *b.shape)) for b, part in zip(self._buckets, parts, strict=True)
        ]

    def rotate(self, flat: Tensor, *, back: bool = False) -> Tensor:
        """Rotate a flat tensor into the eigenbases, or out of them if `back` is true."""
        parts = []
        for bucket, x in self._stacks(flat):
            # Each product moves the last axis to the front, so all of them restore the order.
            for side, basis in reversed(self._factors(bucket)):
                x = x.reshape(bucket.count, -1, side)
                x = x.mT if basis is None else times_transposed(basis if back else basis.mT, x)
            parts.append(x.reshape(-1))
        return torch.cat(parts)

    def _factors(self, bucket: _Bucket) -> list[tuple[int, Any]]:
        factors: list[tuple[int, Any]] = [
            (side, self._bases[side][bucket.rows[axis]] if axis in bucket.rows else None)
            for axis, side in enumerate(bucket.shape)
        ]
        if not bucket.has_kernel:
            return factors
        (height, down), (width, across) = factors[2:]
        kronecker = down[:, :, None, :, None] * across[:, None, :, None, :]
        return [
            *factors[:2],
            (height * width, kronecker.reshape(-1, height * width, height * width)),
        ]

    def observe(self, gradient: Tensor, weight: Tensor) -> None:
        """Update the moving averages of the covariances with this gradient."""
        news: dict[int, list[Tensor]] = defaultdict(list)
        for bucket, stack in self._stacks(gradient):
            for axis in bucket.rows:
                if axis < 2 or not bucket.has_kernel:
                    news[bucket.shape[axis]].append(_covariance(stack, axis))
            if bucket.has_kernel:
                height, width = bucket.shape[2:]
                taps = stack.view(bucket.count, -1, height * width)
                joint = (taps.mT @ taps).view(-1, height, width, height, width)
                news[height].append(joint.diagonal(dim1=2, dim2=4).sum(3))
                news[width].append(joint.diagonal(dim1=1, dim2=3).sum(3))
        for side, pool in self._covariances.items():
            pool.lerp_(torch.cat(news[side]), weight)

    def renew(self, variance: Tensor) -> None:
        """Update the eigenbases by one step of orthogonal iteration.

        `variance` is permuted in place to follow the new order of the basis vectors.
        """
        orders = {}
        with without_tf32():
            for side, bases in self._bases.items():
                new, orders[side] = iterated(bases, self._covariances[side])
                bases.copy_(new)
        for bucket, stack in self._stacks(variance):
            for axis, rows in bucket.rows.items():
                shape = [side if at == axis else 1 for at, side in enumerate(bucket.shape)]
                order = orders[bucket.shape[axis]][rows].view(bucket.count, *shape)
                stack.copy_(stack.gather(axis + 1, order.expand_as(stack)))


def _pool(members: list[tuple[dict[str, Any], int]], key: str) -> Tensor:
    pool = torch.stack([state[key][axis] for state, axis in members])
    for (state, axis), view in zip(members, pool, strict=True):
        state[key][axis] = view
    return pool


def iterated(bases: Tensor, covariances: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each basis by its variances, and return the Q of `covariance @ basis`, and the order.

    That product is too ill-conditioned for float32. But if `basis.T @ covariance @ basis` is
    `L @ L.T`, then `basis @ L` has the same Q, and its columns are far from parallel. So Cholesky
    QR serves, which unlike `torch.linalg.qr` runs as one batched job on a GPU.
    """
    side, dtype = bases.shape[1], torch.promote_types(bases.dtype, torch.float32)
    old, covariance = bases.to(dtype), covariances.to(dtype)
    trace = _diagonal(covariance).sum(1).clamp(min=torch.finfo(dtype).tiny)
    covariance = covariance / trace[:, None, None]
    seen = old.mT @ covariance @ old
    # Rounding makes some variances of a singular covariance negative. The shift lifts them, and
    # keeps the directions that no gradient has taken. It is small for channels of small gradients.
    scales = (old.square() * _diagonal(covariance)[..., None]).sum(1)
    _diagonal(seen).add_((2 * side + 16) * torch.finfo(bases.dtype).eps * scales + 1e-12)
    order = _diagonal(seen).argsort(dim=1, descending=True, stable=True)
    old = old.take_along_dim(order[:, None], 2)
    seen = seen.take_along_dim(order[:, None], 2).take_along_dim(order[:, :, None], 1)
    lower, failures = torch.linalg.cholesky_ex(seen)
    new = old @ (lower / lower.norm(dim=1, keepdim=True))
    for shift in (side * torch.finfo(dtype).eps, 0):  # with it, the first pass cannot break down
        gram = new.mT @ new
        _diagonal(gram).add_(shift)
        lower, info = torch.linalg.cholesky_ex(gram)
        new = torch.linalg.solve_triangular(lower.mT, new, upper=True, left=False)
        failures = failures + info
    failed = (failures != 0) | ~new.isfinite().flatten(1).all(1)
    return torch.where(failed[:, None, None], old, new), order


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
