"""Shows the fields of a run's parts as attributes of the runner, as Catalyst's code expects."""

from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def viewing(part: str, names: str) -> Callable[[_Class], _Class]:
    """Return a class decorator by which each of these names reads and writes that of `part`."""

    def decorate(cls: _Class) -> _Class:
        for name in names.split():
            setattr(cls, name, _view(part, name))
        return cls

    return decorate


def _view(part: str, name: str) -> property:
    def read(runner: Any) -> Any:
        return getattr(getattr(runner, part), name)

    def write(runner: Any, value: Any) -> None:
        setattr(getattr(runner, part), name, value)

    return property(read, write)
