"""Resolves a device's name to a torch device, and checks that the device works."""

import functools
import platform
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError

_BUILDS = "from pytorch.org/get-started/locally"


def choose_device(name: str, local_rank: int | None = None, key: str | None = None) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`.

    With several ranks, each takes the GPU of its `local_rank`. A GPU that torch cannot use raises
    an `InputError` that says how to fix it. `auto` warns and takes the CPU instead, unless there
    are several ranks, which must all be on one kind of device.
    """
    if not (parts := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name).lower())):
        raise InputError(f"there is no device '{name}'. Use auto, cpu, cuda or cuda:N.", key)
    if parts[0] == "cpu":
        return torch.device("cpu")
    if parts[1] and local_rank is not None:
        raise InputError("under torchrun each rank takes its own GPU. Use cuda.", key)
    index = int(parts[1] or local_rank or 0)
    fault = gpu_fault(index)
    if fault and (parts[0] != "auto" or local_rank is not None):
        raise InputError(f"{fault} Or set the device to cpu.", key)
    if fault:
        warn(f"using the CPU, because {fault}")
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if parts[0] == "auto" and not count:
        return torch.device("cpu")
    if index >= count:
        fewer = "fewer ranks" if local_rank else "a lower number"
        cure = f"Use {fewer}." if count else "Use cpu or auto."
        raise InputError(f"cuda:{index} is not there; torch sees {count} GPUs. {cure}", key)
    return torch.device("cuda", index)


def gpu_fault(index: int = 0) -> str | None:
    """Return why torch cannot use a GPU that the machine has and how to fix it, or else None."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    # torch warns about the driver only once in a process. `device_count` uses NVML, not CUDA.
    said = [str(each.message) for each in caught if "CUDA initialization" in str(each.message)]
    if not available and said:
        return _explain_cuda_error(said[0], index)
    if not torch.backends.cuda.is_built() and not available and shutil.which("nvidia-smi"):
        return f"this torch was built without CUDA. Install a CUDA build {_BUILDS}."
    if index >= torch.cuda.device_count():
        return None
    try:
        (torch.ones(1, device=torch.device("cuda", index)) + 1).item()
    except RuntimeError as error:
        return _explain_cuda_error(str(error), index)
    return None


def _explain_cuda_error(message: str, index: int) -> str:
    """Turn one of torch's CUDA errors into a message that says what to do.

    The errors have no codes, so they are matched by their text. An unknown one is quoted.
    """
    build = f"torch {torch.__version__}"
    if "no kernel image" in message:
        card = torch.cuda.get_device_name(index)
        capability = "{}.{}".format(*torch.cuda.get_device_capability(index))
        return (
            f"{build} has no kernels for this GPU ({card}, compute capability {capability}). "
            f"Install a build that has, {_BUILDS}; older cards need one for an older CUDA."
        )
    if "too old" in message or "driver version is insufficient" in message:
        return (
            f"the NVIDIA driver is too old for {build}, which is built for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a build for an older CUDA "
            f"{_BUILDS}."
        )
    first_line = message.strip().partition("\n")[0].rstrip(".")
    return f"{build} cannot use cuda:{index}: {first_line}. See what nvidia-smi says of it."


def device_name(device: torch.device) -> str:
    """Return the GPU's model name, or `cpu`."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


@functools.cache
def processor_name() -> str:
    """Return the CPU's model name or, where the system gives none, its architecture."""
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.+)", info.read_text() if info.exists() else "", re.M)
    return " ".join(found[1].split()) if found else platform.processor() or platform.machine()
