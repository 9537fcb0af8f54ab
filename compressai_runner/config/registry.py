"""Turns `{type: name, ...}`, a factory or a ready object into a component."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from compressai_runner.config import objective, signatures
from compressai_runner.config.schema import as_spec
from compressai_runner.support.errors import InputError, describe, suggest
from compressai_runner.user_code.compiled import compiled_cause
from compressai_runner.user_code.importing import import_object
from compressai_runner.user_code.sources import device_guard

F = TypeVar("F", bound=Callable[..., Any])


class Registry:
    """Maps the names that a config gives as `type` to the components of one kind.

    A name is looked up among the registered components, then the built-in ones, then CompressAI's.
    Any other name with a dot in it is imported, as `module.Class` or `file.py:Class`.

    Args:
        kind: What error messages call such a component, such as "optimiser".
        builtins: The `module:name` path of each built-in component inside this package, by name.
            Each is imported on first use.
        compressai: The name of the table in `compressai.registry` to look in after the built-ins.
        supplied: The arguments that the runner passes, so that a config need not give them.
        slot_keys: The keys of a spec that the runner reads itself, and does not pass on as
            arguments.
    """

    def __init__(
        self,
        kind: str,
        builtins: Mapping[str, str],
        compressai: str | None = None,
        supplied: tuple[str, ...] = (),
        slot_keys: tuple[str, ...] = (),
    ) -> None:
        self.kind = kind
        self.builtins = builtins
        self._compressai = compressai
        self._supplied = supplied
        self._slot_keys = slot_keys
        self._registered: dict[str, Callable[..., Any]] = {}

    def register(self, name: str) -> Callable[[F], F]:
        """Return a decorator that makes a class or function available as `type: name`.

        Args:
            name: The name for configs to use. Registering a name again replaces the earlier
                component.

        Returns:
            A decorator that registers its argument and returns it unchanged.

        Raises:
            ValueError: If a built-in component has that name, in any letter case.
        """
        if name.lower() in self.builtins:
            raise ValueError(f"'{name}' is the name of a built-in {self.kind}. Choose another.")

        def decorator(factory: F) -> F:
            self._registered[name] = factory
            return factory

        return decorator

    def complete(self, spec: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Run the checks that need no import, and fill in a built-in component's defaults.

        Args:
            spec: A mapping of `type` and the component's arguments.
            key: The spec's dotted config key, for error messages.

        Returns:
            A copy of the spec. For a built-in component, `type` is in lower case and the defaults
                other than None are filled in.

        Raises:
            InputError: If `type` is missing, or a built-in component is given an unknown argument.
        """
        name, _ = self._split(spec, key)
        if name.lower() not in self.builtins:
            return dict(spec)
        if (defaults := self.defaults(name)) is not None:
            spec = objective.without_inherited(spec, defaults)
            own = [n for n in defaults if n not in self._supplied]
            signatures.check_names(self._split(spec, key)[1], [*own, *self._slot_keys], name, key)
        return self.with_defaults(spec)

    def defaults(self, name: Any) -> Mapping[str, Any] | None:
        """Return the parameters of the built-in component of this name, if they are known."""
        target = self.builtins.get(str(name).lower())
        return signatures.read_defaults(target) if target else None

    def with_defaults(self, spec: Mapping[str, Any]) -> dict[str, Any]:
        """Return a spec with the defaults of the built-in component of its name, if any."""
        if (name := str(spec.get("type")).lower()) not in self.builtins:
            return dict(spec)
        filled = {
            n: list(value) if isinstance(value, tuple) else value
            for n, value in (self.defaults(name) or {}).items()
            if value is not None and value is not signatures.REQUIRED and n not in self._supplied
        }
        return {"type": "", **filled, **spec} | {"type": name}

    def prepare(self, spec: Any, key: str) -> Callable[..., Any]:
        """Check a spec now, and return a function that builds the component later.

        Args:
            spec: A type's name, a mapping of `type` and arguments, a factory (a class, function or
                partial), or a ready object, which is used as it is.
            key: The spec's dotted config key, for error messages.

        Returns:
            A function that takes what the runner supplies and returns the component. It passes on
                all positional arguments, and the keyword arguments that the factory's signature
                names.

        Raises:
            InputError: If the type is missing, unknown or cannot be imported, or the arguments do
                not fit it.
        """
        if is_factory(spec):
            return lambda *args, **context: spec(*args, **accepted_arguments(spec, context))
        if not isinstance(spec, str | Mapping):
            return lambda *args, **context: spec
        name, given = self._split(as_spec(spec), key)
        factory = self.resolve(name, f"{key}.type")
        if objective.INHERITED in given:
            taken = signatures.parameters(factory)[0]
            objective.check_inherited(as_spec(spec), taken)
            given = objective.without_inherited(given, taken)
        arguments = signatures.check_arguments(factory, given, self._supplied, key)

        def construct(*args: Any, **context: Any) -> Any:
            try:
                with device_guard(factory):
                    return factory(*args, **(accepted_arguments(factory, context) | arguments))
            except InputError as error:
                raise error if error.key else InputError(str(error), key) from None
            except Exception as error:
                shown = ", ".join(f"{n}={value!r}" for n, value in given.items())
                cause = describe(error) + compiled_cause(error)
                raise InputError(f"{name}({shown}) failed: {cause}", key) from error

        return construct

    def build(self, spec: Any, key: str, *args: Any, **context: Any) -> Any:
        """Check a spec and build its component.

        Args:
            spec: A name, mapping, factory or ready object, as for `prepare`.
            key: The spec's dotted config key, for error messages.
            *args: Positional arguments for the factory, such as an optimiser's parameters.
            **context: Values that the runner supplies. The factory gets those that its signature
                names.

        Returns:
            The component.

        Raises:
            InputError: If the spec is not valid, or a component given by name fails to build.
        """
        return self.prepare(spec, key)(*args, **context)

    def is_built_in(self, name: Any) -> bool:
        return str(name).lower() in self.builtins

    def knows(self, name: str) -> bool:
        return name in self._registered or self.is_built_in(name)

    def _split(self, spec: Mapping[str, Any], key: str) -> tuple[str, dict[str, Any]]:
        if not isinstance(spec.get("type"), str):
            raise InputError(f"add `type:` to say which {self.kind} this is.", key)
        reserved = ("type", *self._slot_keys)
        return spec["type"], {n: value for n, value in spec.items() if n not in reserved}

    def _compressai_table(self) -> dict[str, Any]:
        if not self._compressai:
            return {}
        return getattr(importlib.import_module("compressai.registry"), self._compressai)

    def in_compressai(self, name: str) -> Any:
        theirs, lower = self._compressai_table(), name.lower()
        if self._compressai == "MODELS" and not theirs.keys() & {name, lower}:
            # After 1.2.8, the zoo has stand-ins for models that register only once they are used.
            listed = pkgutil.resolve_name("compressai.zoo.image:model_architectures").get(lower)
            try:
                getattr(listed, "from_state_dict", None)
            except ImportError as error:
                raise InputError(f"CompressAI's {lower} needs {error.name}. Install it.") from None
        return theirs.get(name, theirs.get(lower))

    def resolve(self, name: str, key: str) -> Callable[..., Any]:
        if name in self._registered:
            return self._registered[name]
        if name.lower() in self.builtins:
            return pkgutil.resolve_name(f"{signatures.PACKAGE}.{self.builtins[name.lower()]}")
        if (theirs := self.in_compressai(name)) is not None:
            return theirs
        if "." in name:
            if not callable(found := import_object(name, key)):
                raise InputError(f"'{name}' is not a class or function. Add the class's name.", key)
            return found
        cure = suggest(name, [*self._compressai_table(), *self._registered, *self.builtins])
        raise InputError(f"unknown {self.kind} '{name}'. {cure} (Your own is module.Class.)", key)


def is_factory(spec: Any) -> bool:
    """Return whether `spec` is a class, function or partial, which builds a component.

    Other callables, such as torch modules, are ready components.
    """
    return isinstance(spec, type | functools.partial) or inspect.isroutine(spec)


def accepted_arguments(factory: Callable[..., Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the arguments that the factory's signature names, and has not bound."""
    named = inspect.signature(factory).parameters
    preset = getattr(factory, "keywords", {})
    return {n: value for n, value in context.items() if n in named and n not in preset}
