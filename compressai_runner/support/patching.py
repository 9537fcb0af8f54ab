"""Changes one object for a while, and never its class."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(instance: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if before:  # never absent for a moment: another thread may be reading it
            attributes.update(before)
        else:
            attributes.pop(name, None)
