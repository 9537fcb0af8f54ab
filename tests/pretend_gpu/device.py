"""The pretend GPU's own state: its random generator, and whether the host may wait for it."""

import contextlib
import traceback
import warnings
from pathlib import Path

import torch

_NOT_THE_CALLER = (
    str(Path(__file__).parent),
    str(Path(torch.__file__).parent),
    contextlib.__file__,
)


class Generator:
    """As CUDA's, it points to a state, which a graph holds on to and a failed capture locks."""

    def __init__(self):
        self.state = torch.Generator()
        self.locked_state = None

    def clone_state(self):
        return self.state.clone_state()

    def graphsafe_set_state(self, state):
        self.state = state


@contextlib.contextmanager
def drawing_from(state):
    """The CPU's kernels know only the CPU's generator, so it takes on this state for a while."""
    hosts = torch.get_rng_state()
    torch.set_rng_state(state.get_state())
    try:
        yield
    finally:
        state.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


class Device:
    def __init__(self):
        self.capability = (9, 0)
        self.generator = Generator()
        #: The graph that is being recorded.
        self.capturing = None
        self.sync_debug_mode = "default"

    def wait(self, why):
        """The host waits for the device, which a capture or the sync debug mode may forbid."""
        if self.capturing:
            raise RuntimeError(f"operation not permitted when stream is capturing ({why})")
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
        if self.sync_debug_mode == "warn":
            frames = traceback.extract_stack()
            *_, place = (each for each in frames if not each.filename.startswith(_NOT_THE_CALLER))
            message = "called a synchronizing CUDA operation"
            warnings.warn_explicit(message, UserWarning, place.filename, place.lineno)

    def api(self):
        """What replaces the functions of `torch.cuda`."""
        generator = self.generator
        return {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "_lazy_init": lambda: None,
            "get_device_name": lambda device=None: "Pretend GPU",
            "get_device_capability": lambda device=None: self.capability,
            "synchronize": lambda device=None: None,
            "mem_get_info": lambda device=None: (2**33, 2**33),
            "max_memory_reserved": lambda device=None: 0,
            "reset_peak_memory_stats": lambda device=None: None,
            "default_generators": (generator,),
            "manual_seed_all": lambda seed: generator.state.manual_seed(seed),
            "get_rng_state": lambda device=None: generator.state.get_state(),
            "set_rng_state": lambda state, device=None: generator.state.set_state(state),
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
        }
