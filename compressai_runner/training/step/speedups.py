"""The speed-ups of the built-in step, and which of them a run tries."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from compressai_runner.support.console import say
from compressai_runner.training.engine import Engine

# Compiling takes about a minute, and saves a GPU some milliseconds a step.
MIN_BATCHES_TO_COMPILE = 10_000
_FIRST_WITH_BF16 = (8, 0)


@dataclass(frozen=True)
class Speedups:
    """A choice of speed-ups. The fields are `engine` keys, and the defaults give the plain step."""

    precision: str = "fp32"
    fast_layers: bool = False
    compile: bool = False
    graph: bool = False

    def __str__(self) -> str:
        more = {"fast layers": self.fast_layers, "compiled": self.compile, "CUDA graph": self.graph}
        return ", ".join([self.precision, *(name for name in more if more[name])])

    def uses(self, key: str) -> bool:
        """Return whether the speed-up with this `engine` key is on."""
        return self != self.without(key)

    def without(self, key: str) -> "Speedups":
        """Return a copy in which the speed-up with this `engine` key is off."""
        return replace(self, **{key: getattr(Speedups(), key)})


def has_bf16(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= _FIRST_WITH_BF16


def named_speedups(engine: Engine) -> Speedups:
    """Return the speed-ups that the config sets explicitly.

    A custom `train_step` gets only these.
    """
    config = engine.config
    return Speedups(config.precision.replace("auto", "fp32"), compile=config.compile is True)


def choose_speedups(engine: Engine, batches: int | None, kept: Mapping[str, Any]) -> Speedups:
    """Resolve the engine's `auto` settings for a run of that many batches.

    `kept` has the choices that a resumed run began with. They stand wherever the device allows.
    """
    config, on_gpu = engine.config, engine.device.type == "cuda"
    chosen = replace(
        named_speedups(engine), fast_layers=config.fast_layers, graph=config.graph and on_gpu
    )
    if config.precision == "auto" and on_gpu:
        if not engine.any_rank(not has_bf16(engine.device)):  # ranks must choose alike
            chosen = replace(chosen, precision=kept.get("precision", "bf16"))
        else:
            say("engine: float32: this GPU has no bf16. engine.precision=fp16 may be faster")
    if config.compile == "auto" and on_gpu:  # a CPU gains nothing over the fast layers
        is_long = batches is None or batches >= MIN_BATCHES_TO_COMPILE
        chosen = replace(chosen, compile=is_long)
        if not kept.get("compile", is_long):
            why = "the run began without it" if is_long else "too short a run to repay it"
            say(f"engine: not compiled: {why}. engine.compile=true asks for it")
    return replace(chosen, **{key: kept[key] for key in ("fast_layers", "compile") if key in kept})
