"""Splits a source file into statements, and says which names each binds, changes and uses."""

import ast
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compressai_runner.user_code.statements import Import, parsed

#: The parts of a dotted name, such as `("nn", "GELU")`.
Dotted = tuple[str, ...]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FILLING_METHODS = ("append", "extend", "insert", "add", "update", "setdefault")
_AS_A_SCRIPT = "__name__ == '__main__'"


@dataclass(eq=False)
class Statement:
    """One statement of a module, or one name of an import."""

    node: ast.stmt
    #: The tests of the `if` statements around it.
    conditions: tuple[ast.expr, ...] = ()
    #: What it imports, if it is an import.
    imported: Import | None = None

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, _DEFINITIONS)

    @functools.cached_property
    def text(self) -> str:
        """Its syntax, without comments, docstrings or layout. Of an import, only the conditions."""
        return _spelt(self._parts)

    @functools.cached_property
    def uses(self) -> set[Dotted | Import]:
        """The outer names that it reads, and the imports inside it, but for its decorators."""
        return {each for part in self._parts for each in _uses(part, skip=self._decorators)}

    @functools.cached_property
    def decorated_by(self) -> set[Dotted | Import]:
        return {each for part in self._decorators for each in _uses(part)}

    @functools.cached_property
    def changes(self) -> set[Dotted]:
        """The outer objects that it fills or assigns to, as `table[key] = value` does."""
        if isinstance(self.node, ast.ClassDef):
            return set()
        found: set[Dotted] = set()
        for node in ast.walk(self.node):
            if isinstance(node, ast.Global):
                found |= {(name,) for name in node.names}
            elif isinstance(node, ast.Attribute | ast.Subscript):
                if not isinstance(node.ctx, ast.Load):
                    found.add(_dotted(node))
            elif isinstance(node, ast.Call) and (called := _dotted(node.func)):
                if called == ("setattr",) and node.args:
                    found.add(_dotted(node.args[0]))
                elif called[-1] in _FILLING_METHODS:
                    found.add(called[:-1])
        own = _locals(self.node) if self.is_definition and found else set()
        return {name for name in found if name and name[0] not in own}

    @functools.cached_property
    def calls(self) -> set[Dotted]:
        """What it calls for the effect alone, as `register(name, f)` or a decorator on `f` does."""
        if self.is_definition:  # a class that is registered and used shows among a model's layers
            calls = self._decorators if isinstance(self.node, _FUNCTIONS) else []
        else:
            calls = [each.value for each in ast.walk(self.node) if isinstance(each, ast.Expr)]
        return set(map(_called, calls)) - {()}

    @property
    def registered_as(self) -> set[str]:
        """The texts in its decorators, such as the name in `@MODELS.register("mine")`."""
        nodes = (node for each in self._decorators for node in ast.walk(each))
        return {str(node.value) for node in nodes if isinstance(node, ast.Constant)}

    @property
    def _parts(self) -> list[ast.AST]:
        return [*self.conditions] if self.imported else [*self.conditions, self.node]

    @property
    def _decorators(self) -> list[ast.expr]:
        return getattr(self.node, "decorator_list", [])


@functools.lru_cache(maxsize=1024)
def names_in(source: bytes, scope: Dotted = ()) -> dict[str, list[Statement]]:
    """Return a module's statements by the names that they bind, or those of a function in it.

    Star imports are under `*`, and a statement that binds nothing has a made-up name.
    """
    if scope:
        outer = [each.node for each in names_in(source, scope[:-1]).get(scope[-1], ())]
        body = [line for node in outer if isinstance(node, _FUNCTIONS) for line in node.body]
    else:
        body = parsed(source).body
    found: dict[str, list[Statement]] = {}
    for node, conditions in _flattened(body, ()):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, imported in _imports(node):
                found.setdefault(name, []).append(Statement(node, conditions, imported))
        else:
            statement = Statement(node, conditions)
            for name in sorted(_bound(node)) or [f"<{len(found)}>"]:
                found.setdefault(name, []).append(statement)
    return found


def syntax_of(source: bytes) -> str:
    """Return a text that only a change to the source's syntax tree changes."""
    return _spelt(parsed(source).body)


def _flattened(
    body: Sequence[ast.stmt], conditions: tuple[ast.expr, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.expr, ...]]]:
    for node in body:
        if isinstance(node, ast.If):
            own = () if ast.unparse(node.test) == _AS_A_SCRIPT else (node.test,)
            yield from _flattened(node.body, (*conditions, *own))
            yield from _flattened(node.orelse, (*conditions, ast.UnaryOp(ast.Not(), node.test)))
        elif isinstance(node, ast.Try):
            handled = [line for handler in node.handlers for line in handler.body]
            yield from _flattened([*node.body, *handled, *node.orelse, *node.finalbody], conditions)
        else:
            yield node, conditions


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    """Yield each name that an import binds, with the dotted name of what it stands for."""
    for alias in node.names:
        parts = tuple(alias.name.split("."))
        if isinstance(node, ast.ImportFrom):
            module = tuple(node.module.split(".")) if node.module else ()
            whole = module if alias.name == "*" else (*module, *parts)
            yield alias.asname or alias.name, Import(whole, level=node.level)
        else:
            yield alias.asname or parts[0], Import(parts if alias.asname else parts[:1])


def _bound(node: ast.AST) -> set[str]:
    """Return the names that a statement binds in the scope that it is in."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {name for name, _ in _imports(node)}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound(child)}


def _locals(function: Any) -> set[str]:
    names = {each.arg for each in ast.iter_child_nodes(function.args) if isinstance(each, ast.arg)}
    names = names.union(*map(_bound, _body(function)))
    shared = (each.names for each in ast.walk(function) if isinstance(each, ast.Global))
    return names.difference(*shared)


def _body(function: Any) -> list[ast.AST]:
    return [function.body] if isinstance(function, ast.Lambda) else function.body


def _uses(node: ast.AST, skip: Sequence[ast.AST] = ()) -> Iterator[Dotted | Import]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield from (imported for _, imported in _imports(node))
        return
    if isinstance(node, ast.Name | ast.Attribute) and (name := _dotted(node, through_items=False)):
        if isinstance(node.ctx, ast.Load):
            yield name
        return
    inside: list[ast.AST] = []
    own: set[str] = set()
    if isinstance(node, (*_FUNCTIONS, ast.Lambda)):
        inside, own = _body(node), _locals(node)
    elif isinstance(node, _COMPREHENSIONS):
        inside = list(ast.iter_child_nodes(node))
        own = own.union(*(_bound(each.target) for each in node.generators))
        yield from _uses(node.generators[0].iter)
    for child in ast.iter_child_nodes(node):
        if child in skip:
            continue
        for used in _uses(child):
            if isinstance(used, Import) or used[0] not in own or child not in inside:
                yield used


def _called(node: ast.AST) -> Dotted:
    return _called(node.func) if isinstance(node, ast.Call) else _dotted(node)


def _dotted(node: ast.AST, through_items: bool = True) -> Dotted:
    """Return the parts of `a.b.c`, or nothing for any other expression. `a.b[0]` counts as a.b."""
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value, through_items)):
        return (*owner, node.attr)
    if isinstance(node, ast.Subscript) and through_items:
        return _dotted(node.value)
    return (node.id,) if isinstance(node, ast.Name) else ()


def _spelt(node: Any) -> str:
    """Write a tree out. `ast.dump` will not do: its fields differ between releases of Python."""
    if isinstance(node, list):
        return ",".join(_spelt(item) for item in node if not _does_nothing(item))
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # only some releases put empty texts between its fields
        return f"f({_spelt([part for part in node.values if getattr(part, 'value', 0) != ''])})"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = ((name, _spelt(value)) for name, value in ast.iter_fields(node) if value is not None)
    return f"{type(node).__name__}({' '.join(f'{name}={text}' for name, text in fields if text)})"


def _does_nothing(node: Any) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Pass)
