"""Copies a codec or a model, so that what one of the two stores is unknown to the other.

`copy.deepcopy` would not do. It fails on locks and on tensors with a gradient's history, leaves
closures and hooks bound to the original, and takes the memory of the weights each time.
"""

import copy
import enum
import functools
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_T = TypeVar("_T")
_FLAT = np.ndarray, bytearray, random.Random, np.random.Generator, np.random.RandomState
_LIBRARIES = {*sys.stdlib_module_names, "torch", "compressai_runner"}


def twin(original: _T) -> _T:
    """Return a copy with its own attributes and buffers, to which its closures and hooks refer.

    The two share their parameters, which coding only reads, what cannot be copied, such as locks
    and scripted modules, and data that only a closure holds, such as a list that a user's hook
    reports to. `leaks.py` finds a codec that passes a picture through those.
    """
    return _Copier().whole(original)


class _Copier:
    def __init__(self) -> None:
        #: By its id, each original, which is kept so that the id stays its own, and its copy.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._cells: list[CellType] = []

    def whole(self, old: Any) -> Any:
        new = self.of(old)
        for cell in self._cells:  # only now is it known what belongs to the original
            if id(cell.cell_contents) in self._copies:
                cell.cell_contents = self.of(cell.cell_contents)
        return new

    def of(self, old: Any) -> Any:
        """Return the copy of a value. It is noted before it is filled, since it may hold itself."""
        if id(old) not in self._copies:
            self._copies[id(old)] = old, (new := self._shell(old))
            if new is not old:
                self._fill(new, old)
        return self._copies[id(old)][1]

    def _shell(self, old: Any) -> Any:
        """Return a copy that may still lack its content, or the value itself to share it."""
        kind = type(old)
        if kind in (dict, OrderedDict, defaultdict, list, set, deque):
            (empty := old.copy()).clear()
            return empty
        if kind is tuple:
            return tuple(map(self.of, old))
        if issubclass(kind, tuple) and hasattr(old, "_make"):
            return old._make(map(self.of, old))
        if issubclass(kind, Tensor):
            return old if isinstance(old, nn.Parameter) or is_lazy(old) else old.detach().clone()
        if issubclass(kind, _FLAT):
            return copy.deepcopy(old)
        if kind is MethodType:
            return MethodType(self.of(old.__func__), self.of(old.__self__))
        if kind is functools.partial:
            return kind(self.of(old.func), *self.of(old.args), **self.of(old.keywords))
        if kind is weakref.ref and id(old()) in self._copies:  # as from a layer to its model
            return kind(self.of(old()))
        if kind is CellType:
            return CellType()
        if kind is FunctionType:
            cells = tuple(map(self.of, old.__closure__ or ()))
            return FunctionType(old.__code__, old.__globals__, old.__name__, None, cells)
        if kind is SimpleNamespace:
            return kind()
        try:
            return object.__new__(kind) if _is_copyable(kind) else old
        except TypeError:  # it has a native part
            return old

    def _fill(self, new: Any, old: Any) -> None:
        if isinstance(old, dict):
            new.update({self.of(key): self.of(value) for key, value in old.items()})
        elif isinstance(old, list | deque):
            new.extend(map(self.of, old))
        elif isinstance(old, set):
            new.update(map(self.of, old))
        elif isinstance(old, CellType) and old != CellType():
            new.cell_contents = old.cell_contents
            self._cells.append(new)
            if callable(old.cell_contents):
                self.of(old.cell_contents)
        elif isinstance(old, FunctionType):
            new.__defaults__ = self.of(old.__defaults__)
            new.__kwdefaults__ = self.of(old.__kwdefaults__)
        if hasattr(old, "__dict__") and not isinstance(old, MethodType):
            vars(new).update({name: self.of(value) for name, value in vars(old).items()})


def _is_copyable(kind: type) -> bool:
    """Return whether an object of this class is no more than its `__dict__`, and may hold state."""
    # With `__del__`, the end of the copy would close or delete what the original still uses.
    if issubclass(kind, torch.jit.ScriptModule | enum.Enum) or hasattr(kind, "__del__"):
        return False
    if issubclass(kind, nn.Module) or kind.__module__.startswith("compressai_runner.codecs."):
        return True
    is_plain = kind.__dictoffset__ and not getattr(kind, "__slots__", ())
    return bool(is_plain) and kind.__module__.partition(".")[0] not in _LIBRARIES
