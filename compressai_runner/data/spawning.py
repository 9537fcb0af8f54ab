"""Keeps a spawned worker, as on macOS, from running the user's script again."""

import contextlib
import linecache
import multiprocessing
import pickle
import re
import sys
from collections.abc import Iterator
from types import ModuleType

from compressai_runner.support.errors import InputError

_GUARD = re.compile(r"\s*if .*__name__.*__main__")


@contextlib.contextmanager
def script_not_run_again() -> Iterator[None]:
    """Hide a script that has no `__main__` guard from the processes that the block spawns.

    A spawned process imports the script first, in case that its job is defined there.
    """
    script = sys.modules["__main__"]
    # Without `allow_none`, asking would fix the method. The first of all methods is the default.
    method = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    lines = linecache.getlines(getattr(script, "__file__", ""))
    if method == "fork" or any(map(_GUARD.match, lines)):
        yield
        return
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    except pickle.PicklingError as error:
        raise InputError(
            f"a worker process needs something that your script defines ({error}). Put the lines "
            'that run under `if __name__ == "__main__":`, or move the definition into a module.'
        ) from None
    finally:
        sys.modules["__main__"] = script
