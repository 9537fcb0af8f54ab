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
        attributes.pop(name, None)
        attributes.update(before)
