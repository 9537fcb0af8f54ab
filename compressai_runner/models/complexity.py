"""Counts the multiply-accumulates and the peak memory of torch code while it runs."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry

from compressai_runner.support.dispatching import DispatchMode

# torch has a formula for each attention kernel but the CPU's. The kernels have no public names.
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention  # noqa: SLF001
_FLASH_ON_CPU = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
_FLOPS = {_FLASH_ON_CPU: flop_registry[_FLASH], **flop_registry}


class Cost(DispatchMode):
    """Counts the work inside its `with` block, using the formulas of torch's flop counter.

    That counter itself is too slow for an autoregressive coder's million small operations.
    """

    def __init__(self) -> None:
        super().__init__()
        #: Multiply-accumulates in convolutions, matrix products and attention.
        self.macs = 0
        #: The peak total size of the tensors created in the block, on any device.
        self.peak_bytes = 0
        self._bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if formula := _FLOPS.get(func.overloadpacket):
            self.macs += formula(*args, **kwargs, out_val=result) // 2
        given = _storages((*args, *kwargs.values()))  # views and in-place ops add no memory
        for key, storage in _storages(result if isinstance(result, tuple) else [result]).items():
            if key not in given:
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def count_skipped(macs: int) -> None:
    """Count work that the model's own code does and a faster form leaves out, as papers do."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Cost):
            mode.macs += macs


def _storages(values: Iterable[Any]) -> dict[int, Any]:
    storages = [value.untyped_storage() for value in values if isinstance(value, Tensor)]
    return {id(storage): storage for storage in storages}
