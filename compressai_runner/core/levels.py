"""What the engine's `auto` settings mean for one run."""

from dataclasses import dataclass
from typing import Any

import torch

from compressai_runner.core.cuda_graph import CudaGraphs
from compressai_runner.core.engine import Engine
from compressai_runner.support.console import say

# Compiling takes about a minute, and saves a GPU some milliseconds a step. The rule reads the run's
# whole length, so that a resumed run does the arithmetic that it began with.
MIN_BATCHES_TO_COMPILE = 10_000
_FIRST_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Levels:
    precision: str
    compiled: bool
    fast_forms: bool = False
    #: What records a graph, if anything does.
    graphs: Any = None

    def __str__(self) -> str:
        more = {
            "fast layers": self.fast_forms,
            "compiled": self.compiled,
            "CUDA graph": self.graphs,
        }
        return ", ".join([self.precision, *(name for name in more if more[name])])

    def lacks(self, other: "Levels") -> list[str]:
        lost = {
            "not compiled": other.compiled and not self.compiled,
            "no fast layers": other.fast_forms and not self.fast_forms,
            "float32": other.precision != self.precision,
        }
        return [level for level in lost if lost[level]]


def choose_levels(engine: Engine, batches: int | None, built_in: bool) -> Levels:
    """Somebody else's step gets only what was asked for by name."""
    config, on_gpu = engine.config, engine.device.type == "cuda"
    precision, compiled = config.precision.replace("auto", "fp32"), config.compile is True
    if not built_in:
        return Levels(precision, compiled)
    if config.precision == "auto" and on_gpu:
        if torch.cuda.get_device_capability(engine.device) >= _FIRST_WITH_BF16:
            precision = "bf16"
        else:
            say("engine: float32: this GPU has no bf16. engine.precision=fp16 may be faster")
    short = False
    if config.compile == "auto" and on_gpu:  # a CPU gains nothing over the fast layers
        short = batches is not None and batches < MIN_BATCHES_TO_COMPILE
        compiled = not short
    graphs = CudaGraphs(engine.device) if config.graph and on_gpu else None
    levels = Levels(precision, compiled, fast_forms=True, graphs=graphs)
    say(f"engine: {levels}" + ("; too short a run to repay compiling" if short else ""))
    return levels
