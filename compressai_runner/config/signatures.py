"""Finds the arguments that a component takes, and checks the given ones against them."""

import ast
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from compressai_runner.config import coding_keys
from compressai_runner.config.schema import explain
from compressai_runner.support.errors import InputError, closest, suggest

PACKAGE = "compressai_runner"
REQUIRED = inspect.Parameter.empty
_ROOT = Path(__file__).parents[1]
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def classes_in(package: str, suffix: str) -> dict[str, str]:
    """Find the modules that define a class named after them, without importing any.

    For the suffix `Task`, `tasks/variable_rate.py` must define `VariableRateTask`. The result has
    each such class's `module:name`, by its module's name.
    """
    found = {}
    for file in sorted((_ROOT / package).glob("*.py")):
        name = file.stem.title().replace("_", "") + suffix
        if f"\nclass {name}(" in file.read_text(encoding="utf-8"):
            found[file.stem] = f"{package}.{file.stem}:{name}"
    return found


@functools.cache
def read_defaults(target: str) -> Mapping[str, Any] | None:
    """Return a built-in component's parameters and their defaults, read from its source file.

    The result is None if it takes any `**kwargs` that do not go to a class of ours. The source is
    parsed because importing it would import torch, and a typo would be reported ten seconds later.
    """
    module, _, name = target.partition(":")
    path = _ROOT.joinpath(*module.split(".")).with_suffix(".py")
    body = ast.parse(path.read_bytes()).body
    node, inherited = next(n for n in body if getattr(n, "name", "") == name), None
    if isinstance(node, ast.ClassDef):
        inherited = _defaults_of_base(node, body)
        node = next((n for n in node.body if getattr(n, "name", "") == "__init__"), node)
    if not isinstance(node, ast.FunctionDef):
        return inherited or {}
    names = [argument.arg for argument in node.args.args if argument.arg != "self"]
    names += [argument.arg for argument in node.args.kwonlyargs]
    given = [*node.args.defaults, *node.args.kw_defaults]
    given = [None] * (len(names) - len(given)) + given
    defaults = [ast.literal_eval(each) if each else REQUIRED for each in given]
    found = dict(zip(names, defaults, strict=True))
    if node.args.kwarg is None:
        return found
    if not isinstance(unpacked := node.args.kwarg.annotation, ast.Subscript):
        return inherited and {**inherited, **found}
    return found | dict.fromkeys(getattr(coding_keys, ast.unparse(unpacked.slice)).__annotations__)


def _defaults_of_base(cls: ast.ClassDef, module: list[ast.stmt]) -> Mapping[str, Any] | None:
    """Return `read_defaults` of a class's first base, if it is imported from this package."""
    base = ast.unparse(cls.bases[0]) if cls.bases else "object"
    for each in module:
        if isinstance(each, ast.ImportFrom) and base in (alias.name for alias in each.names):
            package, _, path = (each.module or "").partition(".")
            return read_defaults(f"{path}:{base}") if package == PACKAGE else None
    return None


def parameters(factory: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the factory's named parameters, and whether it takes any `**kwargs`.

    Those of `**keys: Unpack[Keys]` count as named. For a class that takes any `**kwargs`, the
    parameters of its base classes are included.
    """
    found = inspect.signature(factory).parameters
    named = {name: p for name, p in found.items() if p.kind not in _VARIADIC}
    if keys := unpacked_keys(factory):
        keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
        return named | {name: keyword(name, default=None) for name in keys.__annotations__}, False
    takes_any = any(p.kind is p.VAR_KEYWORD for p in found.values())
    if takes_any and isinstance(factory, type) and factory.__mro__[1] is not object:
        for name, p in parameters(factory.__mro__[1])[0].items():
            named.setdefault(name, p.replace(default=None) if p.default is REQUIRED else p)
    return named, takes_any


def unpacked_keys(factory: Callable[..., Any]) -> type | None:
    """Return the `Keys` of a factory that takes `**keys: Unpack[Keys]`."""
    for parameter in inspect.signature(factory).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            return next(filter(typing.is_typeddict, typing.get_args(parameter.annotation)), None)
    return None


def check_names(given: Collection[str], valid: Collection[str], owner: str, key: str) -> None:
    """Raise `InputError` for the first name in `given` that is not in `valid`."""
    for name in given:
        if name not in valid:
            raise InputError(
                f"{owner} has no such argument. {suggest(name, valid)}", f"{key}.{name}"
            )


def check_arguments(
    factory: Callable[..., Any], given: Mapping[str, Any], supplied: Collection[str], key: str
) -> dict[str, Any]:
    """Check `given` against the factory's signature, and return it converted to the right types.

    `supplied` names the arguments that the runner passes, which `given` may leave out.
    """
    named, takes_any = parameters(factory)
    owner = getattr(factory, "__name__", "it")
    origin = getattr(factory, "__module__", "").partition(".")[0]
    # A user's class may really read its `**kwargs`, so only likely typos are refused there.
    lenient = takes_any and origin not in ("compressai", "torch")
    unset = [name for name in named if name not in given]
    suspects = [name for name in given if not lenient or closest(name, unset)]
    check_names(suspects, named, owner, key)
    missing = [n for n in unset if named[n].default is REQUIRED and n not in supplied]
    if missing:
        raise InputError(f"{owner} needs {' and '.join(missing)}. Add {key}.{missing[0]}.", key)
    types = _own_types(factory)
    return {
        name: convert(value, types.get(name, Any), f"{key}.{name}")
        if name in types or origin == PACKAGE
        else _convert_external(value, named.get(name), f"{key}.{name}")
        for name, value in given.items()
    }


def _own_types(factory: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations of the parameters that this package declares, for any factory.

    Those of a base class count if the factory's `**kwargs` go to it.
    """
    found, types = inspect.signature(factory).parameters, {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in found.values())
    if takes_any and isinstance(factory, type) and factory.__mro__[1] is not object:
        types = {n: hint for n, hint in _own_types(factory.__mro__[1]).items() if n not in found}
    if getattr(factory, "__module__", "").startswith(f"{PACKAGE}."):
        is_class = isinstance(factory, type)
        function = inspect.getattr_static(factory, "__init__") if is_class else factory
        types |= typing.get_type_hints(function, include_extras=True)
    return types


def convert(value: Any, annotation: Any, key: str) -> Any:
    """Validate `value` against a type annotation with pydantic, and return it converted."""
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        raise explain(error, key, []) from None


def _convert_external(value: Any, parameter: inspect.Parameter | None, key: str) -> Any:
    """Convert an argument for a component from outside this package.

    Such annotations are often loose, so the only conversions are from text to a bool, int or float,
    and from a mapping to a dataclass. Without the first, `bias: no` would mean true.
    """
    wanted: Any = parameter and parameter.annotation
    if parameter and isinstance(value, str):
        for simple in (bool, int, float):
            if wanted in (simple, simple.__name__) or type(parameter.default) is simple:
                return convert(value, simple, key)
    if type(value) is dict and dataclasses.is_dataclass(wanted) and isinstance(wanted, type):
        return wanted(**check_arguments(wanted, value, (), key))
    return _copy_argument(value)


class _AttributeDict(dict[Any, Any]):
    """A dict that also allows attribute access, for a constructor that reads `config.N`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the mapping has no '{name}', only {', '.join(map(str, self))}")
        return self[name]


def _copy_argument(value: Any) -> Any:
    """Copy nested dicts and lists, so that a constructor cannot change the run's config."""
    if type(value) is dict:
        return _AttributeDict({name: _copy_argument(item) for name, item in value.items()})
    return [_copy_argument(item) for item in value] if type(value) is list else value


def is_of_this_package(definition: Any) -> bool:
    """Return whether a class or a function is one of the runner's own, and not a user's."""
    return definition.__module__.startswith(f"{PACKAGE}.")
