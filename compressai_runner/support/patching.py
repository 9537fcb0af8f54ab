"""Patches an attribute of one object temporarily, without changing its class."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute inside the block, and restore or remove it afterwards."""
    attributes = vars(instance)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        if before:  # overwrite it without deleting it, since another thread may be reading it
            attributes.update(before)
        else:
            attributes.pop(name, None)
