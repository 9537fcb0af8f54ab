"""Reads the code of a notebook or of the script being run, which cannot be imported again.

Importing a script would train once more, and a notebook has no file. So what a class needs is
copied out: the definitions that it names, its imports, and the present values of plain variables.
"""

import ast
import contextlib
import inspect
import linecache
import pkgutil
import sys
import textwrap
import traceback
from collections import ChainMap
from collections.abc import Iterable, Iterator
from typing import Any

from compressai_runner.user_code.reach import Name
from compressai_runner.user_code.statements import parsed
from compressai_runner.user_code.syntax import Dotted, names_in

MAIN = "__main__"
#: How the name of a module starts that holds such a copy.
COPY = "main_copy_"


def is_notebook() -> bool:
    """Return whether the program is typed in, and has no file."""
    return not hasattr(sys.modules[MAIN], "__file__")


class Excerpt:
    """The part of `__main__` that some classes and functions rest on. Others are passed over."""

    def __init__(self, definitions: Iterable[Any]) -> None:
        #: The source of each class and function, by name, after those that it uses.
        self.sources: dict[str, str] = {}
        #: The classes and functions that they use from other modules.
        self.imported: list[Any] = []
        #: The names that cannot be written down, such as a variable that holds a tensor.
        self.missing: list[str] = []
        self._imports, self._values, self._seen = set[str](), set[str](), set[int]()
        for each in sorted(filter(_is_typed, definitions), key=lambda each: each.__qualname__):
            self._add(each)

    @property
    def text(self) -> str:
        """A module of its own. Importing it runs nothing but imports and definitions."""
        head = ["from __future__ import annotations", *sorted(self._imports), *sorted(self._values)]
        return "\n\n\n".join(["\n".join(head), *self.sources.values()]) + "\n"

    def _add(self, definition: Any) -> None:
        if id(definition) in self._seen:
            return
        self._seen.add(id(definition))
        if not (source := _source_of(definition)):
            self.missing.append(definition.__name__)
        statements = [each for found in names_in(source.encode()).values() for each in found]
        uses = {used for each in statements for used in each.uses | each.decorated_by}
        for dotted in sorted(used for used in uses if isinstance(used, tuple)):
            if dotted[0] in vars(sys.modules[MAIN]):
                self._use(dotted, getattr(sys.modules[MAIN], dotted[0]))
        name = definition.__qualname__
        self.sources[name + "'" * sum(key.rstrip("'") == name for key in self.sources)] = source

    def _use(self, dotted: Dotted, value: Any) -> None:
        name, own = dotted[0], getattr(value, "__name__", None)
        if _is_typed(value):
            self._add(value)
            if own != name:
                self.missing.append(name)
        elif inspect.ismodule(value):
            self._imports.add(f"import {own}" + (f" as {name}" if own != name else ""))
            for depth, part in enumerate(dotted[1:], 2):
                value = getattr(value, part, None) if inspect.ismodule(value) else value
                if inspect.ismodule(value) and value.__name__ == ".".join(dotted[:depth]):
                    self._imports.add(f"import {value.__name__}")
        elif _is_importable(value):
            alias = f" as {name}" if own != name else ""
            self._imports.add(f"from {value.__module__} import {own}{alias}")
        elif type(value) is getattr(sys.modules.get("torch"), "device", None):
            self._imports.add("import torch")
            self._values.add(f"{name} = torch.{value!r}")
        elif _is_literal(value):
            self._values.add(f"{name} = {value!r}")
        else:
            self.missing.append(name)
        if (inspect.isclass(value) or inspect.isfunction(value)) and not _is_typed(value):
            self.imported.append(value)


def _is_typed(value: Any) -> bool:
    return hasattr(value, "__qualname__") and getattr(value, "__module__", None) == MAIN


def _is_importable(value: Any) -> bool:
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        return pkgutil.resolve_name(f"{value.__module__}:{value.__name__}") is value
    return False


def _is_literal(value: Any) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
        if value is None or type(value) in (bool, int, float, str, tuple, list, dict):
            return ast.literal_eval(repr(value)) == value
    return False


def _texts() -> list[str]:
    """Return the script, or the cells that IPython has run, with the latest first."""
    main: Any = sys.modules[MAIN]
    return getattr(main, "In", [])[::-1] if is_notebook() else [_text_of(main.__file__)]


def _text_of(file: str) -> str:
    return "".join(linecache.getlines(file))  # where IPython keeps its cells too


def _source_of(definition: Any) -> str:
    """Return a definition as it was typed. A copy must not register itself over the original."""
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    codes = [each.__code__ for each in filter(inspect.isfunction, members)]
    name = Name.of("", definition.__qualname__)
    # Its functions know their cell, which a later one of the same name may have replaced.
    for text in [*(_text_of(code.co_filename) for code in codes), *_texts()]:
        if name.name == "<lambda>":
            nodes = (each for each in ast.walk(parsed(text.encode())) if type(each) is ast.Lambda)
            return "\n".join(ast.unparse(n) for n in nodes if n.lineno == codes[0].co_firstlineno)
        for each in names_in(text.encode(), name.scope).get(name.name, [])[::-1]:
            if each.is_definition:
                marks = (f"@{ast.unparse(n)}\n" for n in getattr(each.node, "decorator_list", []))
                body = "\n".join(text.split("\n")[each.node.lineno - 1 : each.node.end_lineno])
                return "".join(m for m in marks if "register" not in m) + textwrap.dedent(body)
    return ""


def calls_of(factory: Any) -> Iterator[dict[str, Any]]:
    """Yield the arguments of each call of a class in `__main__`, by its variables' present values.

    They are only guesses. An argument that it would take another call to work out is `...`.
    """
    main, names = vars(sys.modules[MAIN]), inspect.signature(factory).parameters
    frames = [frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_globals is main]

    def value(node: ast.expr) -> Any:
        if not any(isinstance(each, ast.Call) for each in ast.walk(node)):
            with contextlib.suppress(Exception):  # a variable may be gone, or be another now
                return eval(ast.unparse(node), {}, ChainMap(*frames, main))
        return ...

    for node in (node for text in _texts() for node in ast.walk(parsed(text.encode()))):
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == factory.__name__:
            found = dict(zip(names, map(value, node.args), strict=False))
            for keyword in node.keywords:
                if keyword.arg:
                    found[keyword.arg] = value(keyword.value)
                elif isinstance(several := value(keyword.value), dict):
                    found |= several
            yield found
