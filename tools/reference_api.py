"""The reference's page on Python: each public class, method and function, from its docstring.

It raises for a docstring that leaves out an argument or the result, so none can be forgotten.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import docstring_parser

import compressai_runner
from compressai_runner.codecs.source_keys import SourceKeys
from compressai_runner.config.coding_keys import FrameKeys, PaddingKeys
from compressai_runner.config.registry import Registry
from compressai_runner.config.signatures import unpacked_keys

INTRODUCTION = """\
# Python

Import these from `compressai_runner`. A class also has the methods of its base class, such as
Catalyst's events, which are not repeated here. `python tools/reference.py` makes this page from the
source; do not edit it.
"""
# The other methods of these classes are for the runner's parts, and may change.
ONLY = {
    "Engine": ["wrap", "copy_from_main"],
    "Task": ["loss", "codec", "check", "training_callbacks"],
    "ImageTask": ["pad_multiple", "loss", "forward", "score", "codec", "check"],
}
# The runner calls this on its own loggers, and it may change too.
INTERNAL = ["join_run"]


def parsed(value: Any) -> docstring_parser.Docstring:
    assert value.__doc__, f"{value} has no docstring"
    return docstring_parser.parse(value.__doc__, docstring_parser.DocstringStyle.GOOGLE)


def meanings(factory: Any) -> dict[str, str]:
    """Return what each argument means, including those of `**keys: Unpack[Keys]`."""
    params = [each for each in parsed(factory).params if each.args[0] == "param"]
    if keys := unpacked_keys(factory):
        params = [each for each in params if not each.arg_name.startswith("**")]
        for group in (PaddingKeys, FrameKeys, SourceKeys, keys):  # a TypedDict hides its bases
            if group.__annotations__.keys() <= keys.__annotations__.keys():
                params += parsed(group).params
    return {each.arg_name: each.description or "" for each in params}


def public_methods(cls: type) -> dict[str, Any]:
    """Return the methods and properties that the class itself adds to the public surface."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("compressai_runner")]
    found = {}
    for name, member in vars(cls).items():
        # A property without a docstring is a view, which the class lists among its attributes.
        is_method = inspect.isfunction(member) or (isinstance(member, property) and member.__doc__)
        is_named = not name.startswith("_")
        is_named &= name in ONLY.get(cls.__name__, [name]) and name not in INTERNAL
        inherited = any(hasattr(base, name) for base in foreign) and not member.__doc__
        if is_method and is_named and not inherited and not name.startswith("on_"):
            found[name] = member
    return found


def page() -> str:
    parts, registries = [INTRODUCTION], []
    for name in compressai_runner._PUBLIC:
        value = getattr(compressai_runner, name)
        if isinstance(value, Registry):
            registries.append(f"`{name}`")
        elif inspect.isfunction(value):
            parts += [f"## `{name}`\n", *described(name, value)]
        else:
            cls = value if isinstance(value, type) else type(value)
            parts += [f"## `{name}`\n", *described(name, value, signature=cls is value)]
            parts += methods(name, cls)
    names = textwrap.fill(f"{', '.join(registries)} hold what a config can name as `type`.", 100)
    register = described("REGISTRY.register", Registry.register)
    return "\n".join([*parts, "## The registries of components\n", f"{names}\n", *register])


def methods(owner: str, cls: type) -> Iterator[str]:
    members = public_methods(cls)
    for name, member in members.items():
        if isinstance(member, property):
            yield f"### `{owner}.{name}`\n"
            yield f"{inspect.getdoc(member)}\n"
        elif member.__name__ == name:
            twins = [other for other, same in members.items() if same is member and other != name]
            yield f"### {', '.join(f'`{each}`' for each in [f'{owner}.{name}', *twins])}\n"
            yield from described(name, member)


def described(name: str, value: Any, signature: bool = True) -> Iterator[str]:
    """Yield the paragraphs for a function, or for a class and its constructor."""
    doc = parsed(value)
    function = value.__init__ if isinstance(value, type) else value
    if signature and inspect.isfunction(function):
        whole = inspect.signature(function)
        shown = [p.replace(annotation=p.empty) for n, p in whole.parameters.items() if n != "self"]
        documented = {param.arg_name.lstrip("*") for param in doc.params}
        assert documented >= {p.name for p in shown}, f"{name} does not document all its arguments"
        returns = whole.return_annotation not in (None, whole.empty)
        assert doc.returns or not returns, f"{name} does not document its result"
        if not dataclasses.is_dataclass(value) or any(p.args[0] == "param" for p in doc.params):
            call = f"{name}{inspect.Signature(shown)}"
            yield f"```\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```\n"
    yield f"{doc.description.strip()}\n"
    attributes = {p.arg_name: p.description for p in doc.params if p.args[0] == "attribute"}
    arguments = meanings(value) if inspect.isfunction(function) else {}
    for title, entries in (("Arguments", arguments), ("Attributes", attributes)):
        if entries:
            yield f"{title}:\n"
            yield "".join(item(f"- `{key}`: {text}", "  ") for key, text in entries.items())
    if doc.returns:
        yield item(f"**Returns:** {doc.returns.description}")
    for error in doc.raises:
        yield item(f"**Raises** `{error.type_name}`: {error.description}")


def item(text: str, indent: str = "") -> str:
    options = {"subsequent_indent": indent, "break_on_hyphens": False, "break_long_words": False}
    return textwrap.fill(" ".join(text.split()), 100, **options) + "\n"
