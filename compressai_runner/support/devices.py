"""The device that a name means on this machine."""

import re

import torch

from compressai_runner.support.errors import InputError


def choose_device(name: str, local_rank: int | None = None, key: str | None = None) -> torch.device:
    """`auto`, `cpu`, `cuda` or `cuda:N`. One of several ranks takes the GPU of its `local_rank`."""
    if not (parts := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name).lower())):
        raise InputError(f"there is no device '{name}'. Use auto, cpu, cuda or cuda:N.", key)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if parts[0] == "cpu" or (parts[0] == "auto" and not count):
        return torch.device("cpu")
    if parts[1] and local_rank is not None:
        raise InputError("under torchrun each rank takes its own GPU. Use cuda.", key)
    if (index := int(parts[1] or local_rank or 0)) >= count:
        fewer = "fewer ranks" if local_rank else "a lower number"
        cure = f"Use {fewer}." if count else "Use cpu or auto."
        raise InputError(f"cuda:{index} is not there; torch sees {count} GPUs. {cure}", key)
    return torch.device("cuda", index)
