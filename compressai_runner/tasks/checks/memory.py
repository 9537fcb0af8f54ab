"""Refuses validation images that would not fit in memory, before any step is spent."""

import math
import os

import torch

from compressai_runner.data.held_out import HeldOut
from compressai_runner.models.complexity import Cost
from compressai_runner.support import memory
from compressai_runner.support.errors import InputError
from compressai_runner.tasks.checks.subject import Subject

#: A batch of up to this many pixels needs no more than a training step.
_SURELY_FITS = 1_000_000
#: For what the count of tensors misses, such as a convolution's workspace.
_MARGIN = 1.5
#: By then the device holds gradients, an optimiser's state, an average and copies of the weights.
_COPIES_OF_WEIGHTS = 10


def check_memory(subject: Subject, name: str, loader: HeldOut) -> None:
    """Raise `InputError` unless a validation loader's largest batch fits on the device and host."""
    count, _, height, width = loader.largest_batch
    if count * height * width <= _SURELY_FITS:
        return
    side, device = subject.padding.length(256), subject.device
    trial = subject.noise(side)
    if trial.ndim == 5:  # clips, whose frames the loader counts as channels
        trial = trial[:, :1].repeat(1, loader.largest_batch[1] // trial.shape[2], 1, 1, 1)
    subject.model.eval()
    with Cost() as cost:
        subject.task.loss(trial)
    per_pixel = (cost.peak_bytes + trial.nbytes) / (len(trial) * side**2)
    working = _MARGIN * per_pixel * count * math.prod(subject.padding.size(height, width))
    working += _COPIES_OF_WEIGHTS * sum(p.nbytes for p in subject.model.parameters())
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    needs: dict[torch.device, float] = {
        memory.CPU: ranks * loader.host_bytes(pinned=device.type == "cuda")
    }
    needs[device] = needs.get(device, 0) + working * (ranks if device == memory.CPU else 1)
    for where, needed in needs.items():
        if needed > (free := memory.free_memory(where)):
            fitting = math.sqrt(height * width * free / needed / 2)
            crop = min(max(64, int(min(fitting, 2048)) // 64 * 64), loader.smallest_side)
            raise InputError(
                f"validating {count} at a time of its images of {width}x{height} needs about "
                f"{needed / 1e9:.1f} GB of {where.type.upper()} memory, and {free / 1e9:.1f} GB "
                f"are free. Add loaders.{name}.crop={crop}.",
                f"loaders.{name}",
            )
