"""Turns `{type: name, ...}`, a factory or a ready object into a component."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from compressai_runner.config import signatures
from compressai_runner.config.importing import import_object
from compressai_runner.support.errors import InputError, describe, suggest

F = TypeVar("F", bound=Callable[..., Any])


class Registry:
    """The names of one kind of component.

    `builtins` are paths inside this package, imported on first use. `compressai` names the table
    in `compressai.registry` to look in next. The runner supplies the arguments in `supplied`,
    and itself reads the keys in `slot_keys`.
    """

    def __init__(
        self,
        kind: str,
        builtins: Mapping[str, str],
        compressai: str | None = None,
        supplied: tuple[str, ...] = (),
        slot_keys: tuple[str, ...] = (),
    ) -> None:
        self._kind = kind
        self._builtins = builtins
        self._compressai = compressai
        self._supplied = supplied
        self._slot_keys = slot_keys
        self._registered: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[F], F]:
        """A decorator that makes a class or function available as `type: name`."""
        if name.lower() in self._builtins:
            raise ValueError(f"'{name}' is the name of a built-in {self._kind}. Choose another.")

        def decorator(factory: F) -> F:
            self._registered[name] = factory
            return factory

        return decorator

    def complete(self, spec: Mapping[str, Any], key: str) -> dict[str, Any]:
        """The checks that need no import, and the spec with a built-in's defaults filled in."""
        name, arguments = self._split(spec, key)
        if name.lower() not in self._builtins:
            return dict(spec)
        defaults = signatures.read_defaults(self._builtins[name.lower()])
        if defaults is not None:
            own = [n for n in defaults if n not in self._supplied]
            signatures.check_names(arguments, [*own, *self._slot_keys], name, key)
        filled = {
            n: list(value) if isinstance(value, tuple) else value
            for n, value in (defaults or {}).items()
            if value is not None and value is not signatures.REQUIRED and n not in self._supplied
        }
        return {"type": "", **filled, **spec} | {"type": name.lower()}

    def prepare(self, spec: Any, key: str) -> Callable[..., Any]:
        """Check a spec now; the returned function builds it from what the runner supplies."""
        if is_factory(spec):
            return lambda *args, **context: spec(*args, **_wanted(spec, context))
        if not isinstance(spec, str | Mapping):
            return lambda *args, **context: spec
        name, given = self._split({"type": spec} if isinstance(spec, str) else spec, key)
        factory = self._resolve(name, f"{key}.type")
        arguments = signatures.check_arguments(factory, given, self._supplied, key)

        def construct(*args: Any, **context: Any) -> Any:
            try:
                return factory(*args, **(_wanted(factory, context) | arguments))
            except InputError as error:
                raise error if error.key else InputError(str(error), key) from None
            except Exception as error:
                shown = ", ".join(f"{n}={value!r}" for n, value in given.items())
                raise InputError(f"{name}({shown}) failed: {describe(error)}", key) from error

        return construct

    def build(self, spec: Any, key: str, *args: Any, **context: Any) -> Any:
        return self.prepare(spec, key)(*args, **context)

    def _split(self, spec: Mapping[str, Any], key: str) -> tuple[str, dict[str, Any]]:
        if not isinstance(spec.get("type"), str):
            raise InputError(f"add `type:` to say which {self._kind} this is.", key)
        reserved = ("type", *self._slot_keys)
        return spec["type"], {n: value for n, value in spec.items() if n not in reserved}

    def _resolve(self, name: str, key: str) -> Callable[..., Any]:
        if name in self._registered:
            return self._registered[name]
        if name.lower() in self._builtins:
            return pkgutil.resolve_name(f"{signatures.PACKAGE}.{self._builtins[name.lower()]}")
        theirs: dict[str, Any] = {}
        if self._compressai:
            theirs = getattr(importlib.import_module("compressai.registry"), self._compressai)
        for known in (name, name.lower()):
            if known in theirs:
                return theirs[known]
        if "." in name:
            if not callable(found := import_object(name, key)):
                raise InputError(f"'{name}' is not a class or function. Add the class's name.", key)
            return found
        cure = suggest(name, [*theirs, *self._registered, *self._builtins])
        raise InputError(f"unknown {self._kind} '{name}'. {cure} (Your own is module.Class.)", key)


def is_factory(spec: Any) -> bool:
    """Classes, functions and partials build components. Other callables (modules) are ready."""
    return isinstance(spec, type | functools.partial) or inspect.isroutine(spec)


def _wanted(factory: Callable[..., Any], context: Mapping[str, Any]) -> dict[str, Any]:
    named = inspect.signature(factory).parameters
    preset = getattr(factory, "keywords", {})
    return {n: value for n, value in context.items() if n in named and n not in preset}
