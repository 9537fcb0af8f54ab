"""Random numbers that do not depend on a tensor's precision or memory layout."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_HALF = (torch.bfloat16, torch.float16)
_FILLS = (aten.uniform_, aten.normal_, aten.bernoulli_, aten.exponential_)
_MAKES = (aten.rand, aten.randn, aten.rand_like, aten.randn_like, aten.bernoulli)


class SameNoise(TorchDispatchMode):
    """Makes torch draw random numbers in float32 and contiguous layout, and then convert them.

    Otherwise a step in bf16 or channels_last would get other noise than the plain one from the same
    seed, and the two could not be compared.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operation = getattr(func, "overloadpacket", None)
        if operation is aten.native_dropout:
            output, mask = func(_plain(args[0]), *args[1:], **kwargs)
            return torch.empty_like(args[0]).copy_(output), mask
        if operation in _FILLS:
            return args[0].copy_(func(_plain(args[0]), *args[1:], **kwargs))
        if operation not in _MAKES:
            return func(*args, **kwargs)
        like = args[0] if isinstance(args[0], Tensor) else None
        dtype = kwargs.get("dtype")
        if dtype in _HALF:
            kwargs = kwargs | {"dtype": torch.float32}
        if like is None:
            return func(*args, **kwargs).to(dtype or torch.get_default_dtype())
        drawn = func(_plain(like), *args[1:], **kwargs)
        return torch.empty_like(like, dtype=dtype).copy_(drawn)


def _plain(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.dtype in _HALF else tensor).contiguous()
