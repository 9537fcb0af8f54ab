"""Saves and restores the Python state that running a model might change, to undo a trial run."""

import functools
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from compressai_runner.support.errors import is_users_file

#: Where a value is kept: its name, the value, and a function that puts another in its place.
Slot = tuple[str, Any, Callable[[Any], Any] | None]

_CONTAINERS = (dict, list, set, deque)
_PLAIN = (bool, int, float, str, bytes, type(None), ModuleType)
# Anything larger is taken to be a data set that the model holds, and is not saved.
_MAX_OBJECTS = 200_000
_MAX_ELEMENTS = 2**24
_LIBRARIES = {*sys.stdlib_module_names, "torch"}
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda g: g.get_state(legacy=False), lambda g, s: g.set_state(s)),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
    torch.Generator: (
        lambda g: g.get_state().tolist(),
        lambda g, state: g.set_state(torch.tensor(state, dtype=torch.uint8)),
    ),
}


class Snapshot:
    """Saves the state that can be reached from `roots`, so that `restore` can put it back.

    That state is tensors, arrays, attributes, containers, random generators and iterators. The
    search follows the user's own objects, closures and global variables, and stops at those of
    libraries.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        #: After `restore`, the names of the random generators and iterators that were drawn from.
        self.drawn_from: list[str] = []
        self._containers: list[tuple[Any, Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._iterators: dict[int, _TeedIterator] = {}
        self._roots = {id(root): root for root in roots}
        queue: deque[Slot] = deque(("", root, None) for root in self._roots.values())
        seen: dict[int, Any] = {}
        while queue and len(seen) < _MAX_OBJECTS:
            name, value, put = queue.popleft()
            if put and _is_bare_iterator(value):
                self._tee_iterator(name, value, put)
            elif not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                self._save(name, value)
                queue.extend(self._slots(name, value))

    def restore(self, except_for: Collection[Any] = ()) -> None:
        """Restore the saved state, except for the contents of the containers in `except_for`."""
        kept = set(map(id, except_for))
        for container, content in self._containers:
            if id(container) not in kept and not _same_content(container, content):
                container.clear()
                fill = container.update if isinstance(container, dict | set) else container.extend
                fill(content)
        for undo in self._undo:
            undo()

    def _slots(self, name: str, value: Any) -> Iterator[Slot]:
        if isinstance(value, dict):
            for key, item in value.items():
                yield str(key), item, functools.partial(value.__setitem__, key)
        elif isinstance(value, list):
            for index, item in enumerate(value[:_MAX_OBJECTS]):
                yield name, item, functools.partial(value.__setitem__, index)
        elif isinstance(value, tuple | set | deque):
            yield from ((name, item, None) for item in itertools.islice(value, _MAX_OBJECTS))
        elif isinstance(value, type | FunctionType):
            for variable, item, put in _variables(value):
                self._undo.append(functools.partial(put, item))
                yield variable, item, put
            yield from ((name, base, None) for base in getattr(value, "__bases__", ()))
        elif isinstance(value, functools.partial):
            yield from ((name, part, None) for part in (value.func, value.args, value.keywords))
        elif hasattr(type(value), "__self__"):  # a bound method
            yield from ((name, getattr(value, p, None), None) for p in ("__self__", "__func__"))
        elif self._has_attributes_to_follow(value):
            yield from ((name, part, None) for part in (vars(value), type(value)))

    def _has_attributes_to_follow(self, value: Any) -> bool:
        ours = id(value) in self._roots or isinstance(value, nn.Module | SimpleNamespace)
        return (ours or _is_user_defined(type(value))) and hasattr(value, "__dict__")

    def _save(self, name: str, value: Any) -> None:
        if isinstance(value, _CONTAINERS):
            self._containers.append((value, dict(value) if isinstance(value, dict) else [*value]))
        elif isinstance(value, Tensor):
            dense = not is_lazy(value) and value.layout == torch.strided and not value.is_meta
            if dense and (isinstance(value, nn.Parameter) or value.numel() <= _MAX_ELEMENTS):
                self._undo.append(_tensor_restorer(value))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.size <= _MAX_ELEMENTS:
                self._undo.append(functools.partial(np.copyto, value, value.copy()))
        elif type(value) in _GENERATORS:
            state = _GENERATORS[type(value)][0](value)
            self._undo.append(functools.partial(self._rewind, name, value, state))

    def _rewind(self, name: str, generator: Any, state: Any) -> None:
        get_state, set_state = _GENERATORS[type(generator)]
        if pickle.dumps(get_state(generator)) != pickle.dumps(state):  # some states hold arrays
            self.drawn_from.append(name)
            set_state(generator, state)

    def _tee_iterator(self, name: str, iterator: Iterator[Any], put: Callable[[Any], Any]) -> None:
        """Replace an iterator with one branch of a `tee` of it, since it cannot be rewound."""
        if id(iterator) not in self._iterators:
            self._iterators[id(iterator)] = _TeedIterator(iterator)
        put(lent := self._iterators[id(iterator)])

        def take_back() -> None:
            if lent.was_read:
                self.drawn_from.append(name)
            put(lent.unread if lent.was_read else iterator)

        self._undo.append(take_back)


class _TeedIterator:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._branch, self.unread = itertools.tee(iterator)
        self.was_read = False

    def __iter__(self) -> "_TeedIterator":
        return self

    def __next__(self) -> Any:
        self.was_read = True
        return next(self._branch)


def _is_bare_iterator(value: Any) -> bool:
    """Return whether `value` is a generator or one of Python's own iterators.

    Any other iterator keeps its position in attributes, which are saved like other state.
    """
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _is_user_defined(definition: Any) -> bool:
    module = str(definition.__module__)
    if module.partition(".")[0] in _LIBRARIES:
        return False
    return is_users_file(getattr(sys.modules.get(module), "__file__", None) or module)


def _variables(definition: Any) -> Iterator[tuple[str, Any, Callable[[Any], Any]]]:
    """Yield a slot for each class attribute, or each global or closure variable of a function."""
    if not _is_user_defined(definition):
        return
    if isinstance(definition, type):
        for name, value in vars(definition).items():
            if not name.startswith(("__", "_abc")) or name == "__call__":
                yield name, value, functools.partial(_set_if_changed, definition, name)
        return
    code, known = definition.__code__, definition.__globals__
    for name in known.keys() & code.co_names:
        yield name, known[name], functools.partial(known.__setitem__, name)
    for name, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
        if cell != CellType():  # it is not empty
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")


def _set_if_changed(owner: type, name: str, value: Any) -> None:
    if vars(owner).get(name) is not value:  # some classes, such as Enums, refuse any assignment
        setattr(owner, name, value)


def _same_content(container: Any, content: Any) -> bool:
    now, then = (
        [*each, *each.values()] if isinstance(each, dict) else each for each in (container, content)
    )
    return len(now) == len(then) and all(a is b for a, b in zip(now, then, strict=True))


def _tensor_restorer(tensor: Tensor) -> Callable[[], None]:
    memory, values = tensor.data, tensor.data.clone()

    def restore() -> None:
        tensor.data = memory  # CompressAI's masked layers give their weights new memory
        if not torch.equal(memory, values):  # writing to an expanded constant would raise
            memory.copy_(values)

    return restore
