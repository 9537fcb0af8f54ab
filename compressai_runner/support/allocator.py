"""Settings of the C allocator and of Python's collector."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so each step pays for its pages to be zeroed anew.

    From now on the process reuses blocks of up to 32 MB, glibc's limit, and keeps up to 1 GB free.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For large imports, whose millions of objects the collector would search again and again."""
    collected = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collected:
            gc.enable()
