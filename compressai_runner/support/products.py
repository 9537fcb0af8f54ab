"""Large float32 matrix products on a CPU, by oneDNN.

torch takes them from MKL, which uses AVX-512 only on Intel's CPUs, and so runs at half speed on
AMD's. oneDNN, which torch uses for convolutions, runs at full speed on both.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
#: For fewer multiplications than this, calling oneDNN costs more than it saves.
_LEAST_WORK = 2**20


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (a.is_cpu and a.dtype == torch.float32):
        return False
    is_large = a.shape[-2] * a.shape[-1] * b.shape[-2] >= _LEAST_WORK
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_large and is_on and _HAS_AVX512)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear` of two matrices, where no gradient is needed."""
    if not _suits_onednn(rows, weight):
        return F.linear(rows, weight, bias)
    # torch's compiler calls this too. It has no public name.
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")  # noqa: SLF001


def times_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.mT` for two stacks of matrices, where no gradient is needed."""
    if not _suits_onednn(a, b):
        return torch.bmm(a, b.mT)
    return torch.stack([linear(*pair) for pair in zip(a, b, strict=True)])
