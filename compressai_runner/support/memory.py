"""Refuses work that would end in the kernel's out-of-memory killer."""

import contextlib
import resource
from pathlib import Path

import psutil
import torch

from compressai_runner.support.errors import InputError

CPU = torch.device("cpu")

# Where each version of Linux's control groups is mounted, and its names for the limit and the use.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "anon"),
    "memory": ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
}


def free_memory(device: torch.device = CPU) -> int:
    """Return the bytes that this process can still allocate, within any container or job limit."""
    if device.type == "cuda":
        # Not all that torch has reserved and not allocated is free: a live graph keeps its pool.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    limits = [psutil.virtual_memory().available, *_cgroup_room()]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space - psutil.Process().memory_info().vms)
    return min(limits)


def require_memory(needed: float, what: str, device: torch.device = CPU) -> None:
    """Raise `InputError` if fewer than `needed` bytes are free on the device."""
    if device.type == "cuda" and needed <= torch.cuda.mem_get_info(device)[0]:
        return  # emptying the cache would slow the work that follows
    if needed > (free := free_memory(device)):
        raise InputError(
            f"{what} needs about {needed / 1e9:.1f} GB of {device.type.upper()} memory, and "
            f"{free / 1e9:.1f} GB are free. Use a smaller image, or a larger machine."
        )


def _cgroup_room() -> list[int]:
    if not (own := Path("/proc/self/cgroup")).exists():
        return []
    room = []
    for line in own.read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in _CGROUPS:
            root, limit, used = _CGROUPS[controller]
            for folder in (Path(root + str(p)) for p in (group, *Path(group).parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # it sets no limit
                    use = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    room.append(int((folder / limit).read_text()) - int(use[used]))
    return room
