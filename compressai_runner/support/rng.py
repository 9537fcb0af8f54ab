"""The global random generators of Python, NumPy and torch, handled as one."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def derive(*keys: int | str) -> int:
    """Return a seed derived from several keys.

    Unlike with a sum of the keys, (42, 2) and (43, 1) give unrelated seeds.
    """
    numbers = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1, np.uint64)[0])


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, on the CPU and on every GPU."""
    _seed_host(seed)
    torch.cuda.manual_seed_all(seed)


def get_state(device: torch.device) -> dict[str, Any]:
    """Return the generators' state, in types that `torch.load(weights_only=True)` accepts."""
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
    }
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore the generators to a state that `get_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def host_fingerprint(device: torch.device) -> Any:
    """Return a value that changes with any draw from the host's global generators.

    If `device` is the CPU, torch's generator is the device's own, and is left out.
    """
    state = get_state(torch.device("cpu"))
    on_host = b"" if device.type == "cpu" else state["torch"].numpy().tobytes()
    return state["python"], state["numpy"], on_host


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Restore the generators after the block, so that its draws do not affect later ones."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


@contextlib.contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Seed the host's generators from `keys` inside the block, and restore them afterwards."""
    with preserved(torch.device("cpu")):
        _seed_host(derive(*keys))
        yield
