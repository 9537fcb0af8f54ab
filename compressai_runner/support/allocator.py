"""Tunes the C allocator and Python's garbage collector."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks of up to 32 MB (its limit), and keep up to 1 GB free.

    By default it returns large blocks to the system at once, so each step pays for its pages to be
    zeroed again. The setting lasts for the rest of the process.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Turn off the garbage collector inside the block.

    This speeds up large imports, whose millions of objects it would scan again and again.
    """
    collected = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collected:
            gc.enable()
