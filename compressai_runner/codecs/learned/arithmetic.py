"""Makes a model's arithmetic repeatable, so that a decoder gets the encoder's probabilities."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn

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
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Inference on GPU is not recommended")
        yield


@contextlib.contextmanager
def entropy_path_on_one_thread(model: nn.Module) -> Iterator[None]:
    """Run all of the model but `g_a` and `g_s` on one thread inside the block.

    On a CPU, the thread count chooses the kernels and the order of their sums, and so changes the
    entropy parameters. `g_a` and `g_s` do most of the work and compute none of those, so they keep
    all threads.
    """
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        if threads > 1:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
            for part in (child for name, child in model.named_children() if name in ("g_a", "g_s")):
                before = part.register_forward_pre_hook(lambda *_: torch.set_num_threads(threads))
                after = part.register_forward_hook(lambda *_: torch.set_num_threads(1))
                stack.enter_context(before)
                stack.enter_context(after)
        yield
