"""Notices when the Python objects behind a computation change.

A replayed graph runs no Python. Without this, a callback that anneals a temperature or freezes a
layer would be ignored until the replay is next checked. With it, the step is recorded anew at once.
"""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

_PLAIN = (bool, int, float, str, type(None))
# A model with thousands of layers has a tenth as many objects. More means it holds a data set.
_MAX_ITEMS = 200_000


class GraphGuards:
    """Remembers the values reachable from `roots`, so that `change` can tell if one differs.

    It follows attributes, dicts and lists. For a tensor, only the address and `requires_grad`
    count, since a graph reads the content itself. A check takes some 30 ns for each value.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._views: list[tuple[str, Any]] = []
        self.tensors: list[tuple[str, Tensor]] = []
        queue = deque(roots.items())
        seen: set[int] = set()
        while queue and len(seen) < _MAX_ITEMS:
            path, value = queue.popleft()
            if isinstance(value, (*_PLAIN, type, FunctionType, ModuleType)) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self.tensors.append((path, value))
            elif isinstance(value, list | tuple):
                self._views.append((path, value))
                queue.extend((path, item) for item in value)
            elif items := (value if isinstance(value, dict) else getattr(value, "__dict__", None)):
                self._views.append((path, items))
                queue.extend((_joined(path, key), item) for key, item in items.items())
            elif isinstance(value, dict):
                self._views.append((path, value))
        self._live = [v.values() if isinstance(v, Mapping) else v for _, v in self._views]
        self._copies = [list(view) for view in self._live]
        self._values = list(itertools.chain.from_iterable(self._copies))
        self._places = self._tensor_places()

    def _tensor_places(self) -> list[tuple[int, bool]]:
        return [(0 if t.is_sparse else t.data_ptr(), t.requires_grad) for _, t in self.tensors]

    def change(self) -> str | None:
        """Return the name of something that has changed since the guards were made, or None."""
        values = list(itertools.chain.from_iterable(self._live))
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            for (path, view), live, then in zip(self._views, self._live, self._copies, strict=True):
                if len(live) != len(then):
                    return path
                keys: Iterable[Any] = view if isinstance(view, Mapping) else itertools.repeat(None)
                for key, new, old in zip(keys, live, then, strict=False):
                    if not _same(new, old):
                        return _joined(path, key)
            self._values = values
        if (places := self._tensor_places()) != self._places:
            pairs = zip(self.tensors, places, self._places, strict=True)
            return next(path for (path, _), new, old in pairs if new != old)
        return None


def _same(new: Any, old: Any) -> bool:
    return new is old or (isinstance(new, _PLAIN) and type(new) is type(old) and new == old)


def _joined(path: str, key: Any) -> str:
    shown = isinstance(key, str) and key not in ("_modules", "_parameters", "_buffers")
    return f"{path}.{key}" if shown else path
