"""Wraps the calls to CUDA's graph API, so that the code around them can be tested without a GPU."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch


class CudaGraphs:
    """Records one graph at a time, on a stream of its own.

    Two live graphs must not share a stream: destroying one frees the stream's cuBLAS workspace,
    which the other still uses (github.com/pytorch/pytorch/issues/193402).
    """

    #: Counts the times that the device's generator was given a new state object. A graph keeps
    #: drawing from the one that it was recorded with, which no checkpoint would then hold.
    generator_version = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The default stream cannot be captured. Rehearsals use this one too, so that the libraries'
        # workspaces and autograd's nodes belong to it before the capture.
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Run the block on the capture stream, in order with the work on the current stream."""
        main = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(main)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            main.wait_stream(self._stream)

    @contextlib.contextmanager
    def noting_waits(self) -> Iterator[list[str]]:
        """Yield a list that, after the block, holds each `file:line` that waited for the GPU."""
        places: list[str] = []
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield places
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits = [each for each in caught if "called a synchronizing" in str(each.message)]
        places += [f"{each.filename}:{each.lineno}" for each in waits]

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """Record `function` as a graph, and return its outputs and a function that replays it.

        Recording runs no kernel. Each replay refills the output tensors.
        """
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream(self.device)
        try:
            # Other threads keep using CUDA meanwhile, to pin batches and to watch over NCCL.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outputs = function()
        except Exception:
            # torch leaves a failed capture on its stream, and the generator in capture mode.
            torch.cuda.set_stream(main)
            generator = torch.cuda.default_generators[self.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            CudaGraphs.generator_version += 1
            raise
        return outputs, graph.replay
