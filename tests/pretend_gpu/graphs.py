"""Streams and graphs."""

import contextlib

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from pretend_gpu.device import drawing_from
from pretend_gpu.tensors import is_on_gpu

aten = torch.ops.aten
_CUBLAS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)


class Stream:
    def __init__(self, device=None):
        #: Stands for the memory that cuBLAS works in. A destroyed graph frees it.
        self.workspace = object()

    def wait_stream(self, other):
        """All work is done in the order in which it is asked for."""


class Graph:
    def __init__(self):
        self.stream = self.workspace = self.random_state = None
        self._kernels = []
        self._overwritten = []

    def run_and_record(self, kernel, args, kwargs):
        """A real capture runs nothing. This one needs results, so `take_back` undoes the writes."""
        schema = kernel._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        written = [t for t in tree_leaves([given.get(name) for name in names]) if t is not None]
        self._overwritten += [(tensor.detach(), tensor.detach().clone()) for tensor in written]
        result = kernel(*args, **kwargs)
        if kernel.namespace == "aten":
            outputs = tree_map_only(Tensor, Tensor.detach, [] if written else result)
            self._kernels.append((kernel, *_as_recorded((args, kwargs)), tree_leaves(outputs)))
        if kernel.overloadpacket in _CUBLAS:
            self.workspace = self.stream.workspace
        return result

    def take_back(self):
        with _bare_kernels():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)

    def replay(self):
        if self.workspace not in (None, self.stream.workspace):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        with _bare_kernels(), drawing_from(self.random_state):
            for kernel, args, kwargs, outputs in self._kernels:
                results = tree_leaves(kernel(*args, **kwargs))
                for output, result in zip(outputs, results, strict=False):
                    if output is not None:
                        output.copy_(result)

    def __del__(self):
        if self.stream:  # github.com/pytorch/pytorch/issues/193402
            self.stream.workspace = object()


def _as_recorded(arguments):
    """The GPU's tensors by address, and the host's scalars by value."""
    return tree_map_only(Tensor, lambda t: t.detach() if is_on_gpu(t) else t.clone(), arguments)


@contextlib.contextmanager
def _bare_kernels():
    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


def api(device):
    """What replaces the streams and graphs of `torch.cuda`."""
    default_stream = Stream()

    @contextlib.contextmanager
    def capture(graph, stream, **options):
        state = device.generator.state
        graph.stream, graph.random_state, device.capturing = stream, state, graph
        draws = state.get_state()
        try:
            yield
        except Exception:
            device.generator.locked_state = state
            raise
        finally:
            device.capturing = None
            state.set_state(draws)
            graph.take_back()

    return {
        "Stream": Stream,
        "current_stream": lambda device=None: default_stream,
        "set_stream": lambda stream: None,
        "stream": contextlib.nullcontext,
        "CUDAGraph": Graph,
        "graph": capture,
        "is_current_stream_capturing": lambda: device.capturing is not None,
    }
