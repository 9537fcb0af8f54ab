"""Describes the device for the doctor's report."""

from typing import Any

import psutil
import torch

from compressai_runner.support.devices import choose_device, device_name, gpu_fault
from compressai_runner.support.errors import InputError


def describe_device(name: str) -> dict[str, Any]:
    """Describe the device that `name` selects. `type` is None if a run could not start on it."""
    # First, since torch tells only once in a process that the driver is too old.
    fault = gpu_fault(int(name.partition(":")[2] or 0)) if name != "cpu" else None
    if fault and name != "auto":
        return {"type": None, "problem": fault}
    try:
        device = choose_device("cpu" if fault else name, key="engine.device")
    except InputError as error:
        return {"type": None, "problem": str(error)}
    facts = {"type": device.type, "torch_name": str(device), "name": device_name(device)}
    if device.type == "cpu":
        return facts | {
            "threads": torch.get_num_threads(),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "memory_gb": psutil.virtual_memory().total / 1e9,
            "problem": fault and f"a run would use the CPU, because {fault}",
        }
    return facts | {
        "capability": "{}.{}".format(*torch.cuda.get_device_capability(device)),
        "cuda": torch.version.cuda,
        "gpus": torch.cuda.device_count(),
        "memory_gb": torch.cuda.mem_get_info(device)[1] / 1e9,
        "problem": None,
    }
