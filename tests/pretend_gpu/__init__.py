"""A stand-in for `cuda:0`, on which the product's CUDA branches run without a GPU.

Tensors stay in the CPU's memory, and a mark on their storage says where they pretend to be. It
keeps these rules of the real thing:

- An operation may not mix devices, and NumPy cannot read a tensor on the GPU (`tensors.py`).
- Reading a value, or an upload that blocks, makes the host wait (`device.py`).
- A graph records kernels with their addresses and Python's numbers, and runs no Python when it is
  replayed. It depends on its stream's cuBLAS workspace and its generator's state (`graphs.py`).

It is not a GPU. It knows nothing of CUDA's kernels and their rounding, of CUDA's autocast rules, of
memory, of races between streams, or of waits inside torch's C++. It cannot compile.
"""

import contextlib
from unittest import mock

import torch

from pretend_gpu import graphs, tensors
from pretend_gpu.device import Device


@contextlib.contextmanager
def pretend_gpu():
    """Inside, torch has one GPU. Yields its `Device`, whose `capability` a test may change."""
    import accelerate
    import compressai.zoo  # noqa: F401

    accelerate.Accelerator()  # its state is process-wide, and must not keep a GPU that will go
    device = Device()
    replacements = [
        *((torch.cuda, *each) for each in (device.api() | graphs.api(device)).items()),
        *tensors.replacements(device),
        (torch, "compile", lambda function, **options: function),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(tensors.Kernels(device))
        yield device
