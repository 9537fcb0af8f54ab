"""Makes a model's arithmetic repeatable, so that a decoder gets the encoder's probabilities."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from compressai_runner.codecs.learned.coding.transforms import Transform, wrapped
from compressai_runner.support.tf32 import without_tf32


@contextlib.contextmanager
def exact(device: torch.device) -> Iterator[None]:
    """Run the block with deterministic cuDNN kernels, and without gradients, autocast or TF32."""
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        without_tf32(),
        torch.backends.cudnn.flags(
            True, benchmark=False, deterministic=True, allow_tf32=False, fp32_precision="ieee"
        ),
    ):
        yield


@contextlib.contextmanager
def on_one_thread(but: Sequence[Transform]) -> Iterator[None]:
    """Run the block on one thread, but for these transforms.

    On a CPU, the thread count chooses the kernels and the order of their sums, and so changes the
    entropy parameters by more than a float32 decoder survives.
    """
    threads = torch.get_num_threads()

    def on_all(transform: Transform, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _threads(threads):
            return run(*args, **kwargs)

    with _threads(1), wrapped(but, on_all):
        yield


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) == count:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
