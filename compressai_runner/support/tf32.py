"""Turns off the shortcuts that torch may take in float32 convolutions and matrix products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 at full precision inside the block: no TF32 on a GPU, no bf16 on a CPU.

    torch has an older and a newer set of switches, and raises if the older are read while the two
    disagree. So both are set, and both are restored.
    """
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    newer = [operation.fp32_precision for operation in operations]
    matmul, cudnn = "highest", True  # the defaults, used if the user set the newer switches
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32

    def switch(matmul: str, cudnn: bool, newer: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for operation, precision in zip(operations, newer, strict=True):
            operation.fp32_precision = precision

    switch("highest", False, ["ieee"] * len(operations))
    try:
        yield
    finally:
        switch(matmul, cudnn, newer)
