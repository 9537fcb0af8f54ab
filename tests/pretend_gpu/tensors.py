"""Where each tensor pretends to be, and what operations on it may do."""

import contextlib
import functools

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from pretend_gpu.device import drawing_from

aten = torch.ops.aten
RealTensor = torch._C.TensorBase
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_NOTHING = contextlib.nullcontext()

# Their result, or its size, is needed on the host.
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten._unique2}
_READS |= {aten._linalg_check_errors, aten._linalg_eigh}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def is_on_gpu(tensor):
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def _mark(tensor):
    tensor.untyped_storage().on_gpu = True


def _names_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def _tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class Kernels(TorchDispatchMode):
    """Sees every kernel: refuses what CUDA would, and marks the results."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):
        """Nothing is compiled here, and torch's guard against that is slow."""
        return False

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # A view shares its storage, and with that the mark.
        if kernel.is_view or not self._runs_on_gpu(kernel, args, kwargs):
            return kernel(*args, **kwargs)
        if "device" in kwargs:
            kwargs = kwargs | {"device": CPU}
        graph = self.device.capturing
        with self._random_numbers() if _is_random(kernel) else _NOTHING:
            result = (
                graph.run_and_record(kernel, args, kwargs) if graph else kernel(*args, **kwargs)
            )
        for tensor in _tensors_in([result]):
            _mark(tensor)
        return result

    def _random_numbers(self):
        generator = self.device.generator
        if generator.state is generator.locked_state:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return drawing_from(generator.state)

    def _runs_on_gpu(self, kernel, args, kwargs):
        operation, on_gpu, on_host = kernel.overloadpacket, [], []
        for tensor in _tensors_in([*args, *kwargs.values()]):
            (on_gpu if is_on_gpu(tensor) else on_host).append(tensor)
        if not on_gpu:
            # A backward formula makes its zeros on its input's real device.
            in_backward = not on_host and torch._C._current_graph_task_id() != -1
            return in_backward or _names_gpu(kwargs.get("device"))
        if operation is aten.copy_:
            if on_host and not (args[2:] and args[2]):  # the third is `non_blocking`
                self.device.wait("a copy between devices")
            return is_on_gpu(args[0])
        if operation in _INDEXING and is_on_gpu(args[0]):
            if _indexing_waits(operation, *args[1:3]):
                self.device.wait("indexing by a mask, or from the host")
        elif any(_must_be_on_gpu(tensor, kernel, args) for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {kernel}")
        if operation in _READS:
            self.device.wait(str(operation))
        return True


@functools.cache
def _is_random(kernel):
    return torch.Tag.nondeterministic_seeded in kernel.tags


def _indexing_waits(operation, indices, value=None):
    """A mask must be counted, unless one number is assigned to it: that is a `masked_fill`."""
    indices = list(_tensors_in(indices))
    if not all(map(is_on_gpu, indices)):
        return True
    fills = operation is not aten.index and len(indices) == 1 and not value.ndim
    return any(each.dtype == torch.bool for each in indices) and not fills


def _must_be_on_gpu(tensor, kernel, args):
    """A scalar on the host may join in, unless it is written to or stacked."""
    is_written = kernel._schema.is_mutable and tensor is args[0]
    is_stacked = kernel.overloadpacket is aten.stack
    return bool(tensor.ndim and tensor.numel()) or is_written or is_stacked


class _Transfer(torch.autograd.Function):
    """A copy to the other device."""

    @staticmethod
    def forward(ctx, tensor):
        with _disable_current_modes():
            copy = tensor.clone()
        if not is_on_gpu(tensor):
            _mark(copy)
        return copy

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient)


def replacements(device):
    """(owner, name, value) for all that would look at a tensor's real device."""

    def to(tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        place, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if place is not None and place.type == "meta":
            return RealTensor.to(tensor, *args, **kwargs)
        if place is not None and _names_gpu(place) != is_on_gpu(tensor):
            if not non_blocking:
                device.wait(f"a copy to {place}")
            tensor = _Transfer.apply(tensor)
        layout = layout or torch.preserve_format
        return RealTensor.to(tensor, dtype or tensor.dtype, copy=copy, memory_format=layout)

    def tolist(tensor):
        if is_on_gpu(tensor):
            device.wait("tolist")
        with _disable_current_modes():
            return RealTensor.tolist(tensor)

    def numpy(tensor, force=False):
        if is_on_gpu(tensor) and not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu().")
        with _disable_current_modes():
            return RealTensor.numpy(tensor, force=force)

    methods = {
        "device": property(lambda t: GPU if is_on_gpu(t) else RealTensor.device.__get__(t)),
        "is_cuda": property(is_on_gpu),
        "is_cpu": property(lambda tensor: tensor.device == CPU),
        "to": to,
        "type_as": to,
        "cpu": lambda tensor: to(tensor, CPU),
        "cuda": lambda tensor, *args, **kwargs: to(tensor, GPU),
        "tolist": tolist,
        "numpy": numpy,
    }
    elsewhere = [*_literals(), *_optimisers(), *_autocast()]
    return [*((Tensor, *each) for each in methods.items()), *elsewhere]


def _literals():
    """`torch.tensor` and its kin fill their result before any kernel runs."""

    def uploading(make):
        def made(*args, device=None, **kwargs):
            if not _names_gpu(device):
                return make(*args, device=device, **kwargs)
            return make(*args, device=CPU, **kwargs).to(GPU)

        return made

    def new_tensor(tensor, data, **kwargs):
        return torch.tensor(data, **{"dtype": tensor.dtype, "device": tensor.device} | kwargs)

    yield torch, "tensor", uploading(torch.tensor)
    yield torch, "as_tensor", uploading(torch.as_tensor)
    yield Tensor, "new_tensor", new_tensor


def _optimisers():
    group = torch._C._group_tensors_by_device_and_dtype

    def group_by_pretended_device(*args):
        groups = group(*args).items()
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups}

    yield torch._C, "_group_tensors_by_device_and_dtype", group_by_pretended_device
    for name in ("cuda", "accelerator"):  # torch renamed it
        yield torch.optim.Optimizer, f"_{name}_graph_capture_health_check", lambda self: None


def _autocast():
    """The CPU's stands in for CUDA's."""
    start = torch.autocast.__init__

    def start_on_cpu(self, device_type, *args, **kwargs):
        start(self, "cpu", *args, **kwargs)

    yield torch.autocast, "__init__", start_on_cpu
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    yield torch, "is_autocast_enabled", lambda device_type=None: is_enabled("cpu")
    yield torch, "get_autocast_dtype", lambda device_type: get_dtype("cpu")
