"""The global random generators of Python, NumPy and torch, handled as one."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def derive(*keys: int | str) -> int:
    """A seed from several keys. Unlike with their sum, (42, 2) and (43, 1) are unrelated."""
    numbers = [zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys]
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1, np.uint64)[0])


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_all(seed: int) -> None:
    _seed_host(seed)
    torch.cuda.manual_seed_all(seed)


def get_state(device: torch.device) -> dict[str, Any]:
    """The generators' state, in types that `torch.load(weights_only=True)` accepts."""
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
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def host_fingerprint(device: torch.device) -> Any:
    """Changes with any draw but those by `device`'s own generator."""
    state = get_state(torch.device("cpu"))
    on_host = b"" if device.type == "cpu" else state["torch"].numpy().tobytes()
    return state["python"], state["numpy"], on_host


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Whatever is drawn inside has no effect on what is drawn afterwards."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


@contextlib.contextmanager
def seeded(*keys: int | str) -> Iterator[None]:
    """Inside, the host's random numbers are a pure function of `keys`."""
    with preserved(torch.device("cpu")):
        _seed_host(derive(*keys))
        yield
