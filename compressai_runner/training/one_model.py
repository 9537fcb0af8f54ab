"""Checks that the ranks hold one model. `Updater` sees to it in every step."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.support.errors import RunError
from compressai_runner.training.engine import Engine


@torch.no_grad()
def settle_ranks(
    engine: Engine, models: Iterable[nn.Module], parameters: Mapping[str, Tensor]
) -> None:
    """Give every rank the main one's buffers, and raise on a rank whose parameters differ."""
    if engine.num_processes == 1:
        return
    engine.copy_from_main(buffer for model in models for buffer in model.buffers())
    mains = {name: own.clone() for name, own in parameters.items() if not is_lazy(own)}
    engine.copy_from_main(mains.values())
    for name, main in mains.items():
        if not torch.allclose(parameters[name], main, rtol=0, atol=0, equal_nan=True):
            raise RunError(
                f"{name} on rank {engine.process_index} differs from rank 0's. Something other "
                "than an optimiser changes it, such as a callback or the model's forward. After "
                "that change, call runner.engine.copy_from_main([parameter]) on every rank."
            )
