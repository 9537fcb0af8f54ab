"""Callbacks that measure a trial run, and end it as a cluster would."""

import contextlib
import resource
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from compressai_runner.tasks.task import has_codec

#: Untimed steps, by device. After them a GPU has checked its graphs, and holds the images.
WARM_UP_STEPS = {"cpu": 1, "cuda": 25}
# SOAP's tenth step is slower than the others, so the mean is over tens of steps if there is time.
_CYCLE = 10
_ENOUGH_SECONDS, _MOST_SECONDS = 1.0, 6.0


class StopAt:
    """Sends this process SIGTERM after the given step."""

    def __init__(self, step: int) -> None:
        self.step = step

    def after_step(self, runner: Any) -> None:
        if runner.step == self.step:
            signal.raise_signal(signal.SIGTERM)


class Stopwatch:
    """Times the steps after a warm-up, and stops the run when it has seen enough."""

    def __init__(self) -> None:
        self.measured: dict[str, Any] = {}
        self.model: dict[str, Any] = {}
        self._steps = 0
        self._start = self._updating = 0.0

    def before_run(self, runner: Any) -> None:
        parameters = sum(p.numel() for p in runner.named_parameters().values())
        self.model = {"parameters": parameters, "has_codec": has_codec(runner.task)}
        self._steps = -WARM_UP_STEPS[runner.engine.device.type]
        apply = runner.updater.apply

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            apply(*arguments)
            self._updating += time.perf_counter() - start

        runner.updater.apply = timed

    def after_step(self, runner: Any) -> None:
        self._steps += 1
        device = runner.engine.device
        if device.type == "cuda" and self._steps == 1 - WARM_UP_STEPS["cuda"]:
            torch.cuda.empty_cache()  # leave the speed-up check's memory out of the peak
            torch.cuda.reset_peak_memory_stats(device)
        if self._steps == 0:
            torch.get_device_module(device).synchronize(device)
            self._start, self._updating = time.perf_counter(), 0.0
        limit = _MOST_SECONDS if self._steps % _CYCLE else _ENOUGH_SECONDS
        if self._steps <= 0 or time.perf_counter() - self._start < limit:
            return
        torch.get_device_module(device).synchronize(device)
        self.measured = {
            "ms_per_step": 1000 * (time.perf_counter() - self._start) / self._steps,
            # The host does not wait for a GPU's update, and so cannot time it.
            "ms_per_update": 1000 * self._updating / self._steps if device.type == "cpu" else None,
            "memory_gb": _peak_bytes(device) / 1e9,
        }
        signal.raise_signal(signal.SIGTERM)


class Activations:
    """Counts the bytes that the first batch keeps for its backward pass, weights aside."""

    def __init__(self) -> None:
        self.bytes: int | None = None

    @contextlib.contextmanager
    def batch_context(self, runner: Any) -> Iterator[None]:
        if self.bytes is not None:
            yield
            return
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield
        weights = {p.untyped_storage().data_ptr() for p in runner.named_parameters().values()}
        self.bytes = sum(size for place, size in sizes.items() if place not in weights)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
