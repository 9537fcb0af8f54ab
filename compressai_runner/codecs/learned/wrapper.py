"""Calls a model's `compress`. If its coder has another interface, the error holds a wrapper."""

import contextlib
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import WrongOutputError
from compressai_runner.models.arguments import further_parameters
from compressai_runner.models.channels import BUILT_BY
from compressai_runner.user_code import forks
from compressai_runner.user_code.sources import definition_of, root_of

_IS_PATH = re.compile(r"\w*(path|file|filename)|fname|out|output", re.IGNORECASE).fullmatch
_BUILDS_TABLES = re.compile(r"compress_mode|(build|update)_\w*(cdf|table)s?").fullmatch
_SIDES = {"height": "x.shape[2]", "width": "x.shape[3]"}


def compressed(model: Any, x: Tensor, arguments_of: Callable[[str], dict[str, Any]]) -> Any:
    """Return what `compress` gives, or raise WrongOutputError unless `decompress` can take that."""
    given, coded = arguments_of("compress"), None
    if unset := [name for name in _required(model.compress)[1:] if name not in given]:
        fault = f"compress() needs `{unset[0]}`, which task.compress does not give"
        if all(map(_IS_PATH, unset)):
            fault = "compress() writes to a file, whose bytes would not be counted"
            with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Exception):
                coded = model.compress(x, **given, **{name: f"{folder}/{name}" for name in unset})
    elif not _takes(model.decompress, further_parameters(model, "decompress")):
        fault = "decompress() must take the strings and the shape"
        with contextlib.suppress(Exception):  # it may have no tables without the wrapper
            coded = model.compress(x, **given)
    else:
        coded = model.compress(x, **given)
        if not (fault := _misfit(model, coded, arguments_of("decompress"))):
            return coded
    source = _source(model, coded, [*given], [*arguments_of("decompress")])
    file = _folder_of(type(model)) / "wrapped.py"
    name = "wrapped" if inspect.isfunction(BUILT_BY.get(model)) else "Wrapped"
    gaps = ", fill in each `...`" if "..." in source else ""
    raise WrongOutputError(
        f"{fault}. Save the wrapper below as {file}{gaps}, and name the model {file}:{name}. It "
        f"takes the same arguments and weights.\n\n{source}"
    )


def _misfit(model: Any, coded: Any, given: Mapping[str, Any]) -> str:
    if not (isinstance(coded, Mapping) and {"strings", "shape"} <= coded.keys()):
        found = list(coded) if isinstance(coded, Mapping) else f"a {type(coded).__name__}"
        return f"compress() must return a dict with 'strings' and 'shape'. It returns {found}"
    extras = coded.keys() & further_parameters(model, "decompress").keys()
    if not _takes(model.decompress, [*extras, *given]):
        return "decompress() needs more than compress() returns and task.decompress gives"
    return ""


def _takes(decompress: Callable[..., Any], further: Iterable[str]) -> bool:
    try:
        inspect.signature(decompress).bind("strings", "shape", **dict.fromkeys(further))
    except TypeError:
        return False
    return True


def _required(method: Callable[..., Any]) -> list[str]:
    named = inspect.signature(method).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [p.name for p in named if p.default is p.empty and p.kind not in variadic]


def _source(model: Any, coded: Any, to_encoder: list[str], to_decoder: list[str]) -> str:
    """Write the wrapper. The two lists name the arguments that the task passes, such as `qp`."""
    cls, factory = type(model), BUILT_BY.get(model)
    factories: list[Any] = [factory] if inspect.isfunction(factory) else []
    body = []
    if not hasattr(model, "update") and (builder := next(filter(_BUILDS_TABLES, dir(cls)), None)):
        body += ["def update(self):", f"    self.{builder}()", ""]
    body += _methods(model, coded, to_encoder, to_decoder)
    lines = sorted(f"from {_module_of(each)} import {each.__name__}" for each in (cls, *factories))
    if "tempfile" in str(body):
        lines = ["import tempfile", "from pathlib import Path", "", *lines]
    lines += ["", "", f"class Wrapped({cls.__name__}):", *(f"    {line}".rstrip() for line in body)]
    for each in factories:
        lines += ["", "", "def wrapped(**arguments):", f"    model = {each.__name__}(**arguments)"]
        lines += ["    model.__class__ = Wrapped", "    return model"]
    return "\n".join(lines)


def _methods(model: Any, coded: Any, to_encoder: list[str], to_decoder: list[str]) -> list[str]:
    """Write a `compress` that puts all which the decoder takes in `strings`, and a `decompress`."""
    unset = [name for name in _required(model.compress)[1:] if name not in to_encoder]
    path = next(filter(_IS_PATH, unset), None)
    taken, required = inspect.signature(model.decompress).parameters, _required(model.decompress)
    passed = [name for name in taken if name in (*to_encoder, *to_decoder)]
    read = [name for name in taken if path and _IS_PATH(name)][:1]
    offered = coded if isinstance(coded, Mapping) else ()
    wanted = [n for n in taken if (n in required or n in offered) and n not in (*passed, *read)]

    values = {name: "path" if name == path else "..." for name in unset}
    given = "".join(f", {name}={values.get(name, name)}" for name in (*to_encoder, *unset))
    encoding, parts = [f"coded = super().compress(x{given})"], _parts(coded, wanted)
    given = ", ".join(f"{n}={'path' if n in read else n}" for n in (*wanted, *passed, *read))
    decoding = [f"return super().decompress({given})"]
    if path:
        opening = ["with tempfile.TemporaryDirectory() as folder:", '    path = f"{folder}/coded"']
        encoding = [*opening, f"    {encoding[0]}", "    written = Path(path).read_bytes()"]
        decoding = [*opening, "    Path(path).write_bytes(written)", f"    {decoding[0]}"]
        parts, wanted = [*parts, "written"], [*wanted, "written"]
    return [
        f"def compress({', '.join(['self', 'x', *to_encoder])}):",
        *(f"    {line}" for line in encoding),
        f'    return {{"strings": [{", ".join(parts)}], "shape": ()}}',
        "",
        f"def decompress({', '.join(['self', 'strings', 'shape', *passed])}):",
        f"    [{', '.join(wanted)}] = strings",
        *(f"    {line}" for line in decoding),
    ]


def _parts(coded: Any, wanted: list[str]) -> list[str]:
    """Return an expression for each of the decoder's arguments. `coded` is None if not known."""
    if len(wanted) == 1 and not (isinstance(coded, Mapping) and wanted[0] in coded):
        return ["coded"]
    if isinstance(coded, tuple | list) and len(coded) == len(wanted):
        return [f"coded[{number}]" for number in range(len(wanted))]
    keys = {*coded} if isinstance(coded, Mapping) else set()
    if coded is None:
        keys = set(wanted) - _SIDES.keys()
    return [f'coded["{name}"]' if name in keys else _SIDES.get(name, "...") for name in wanted]


def _module_of(definition: Any) -> str:
    return re.sub(rf"^{forks.ALIAS}\d*", forks.PACKAGE, definition.__module__)


def _folder_of(cls: type) -> Path:
    """Return the folder from which the class's module is imported, if that is the user's."""
    if not (definition := definition_of(cls)):
        return Path()
    return Path(os.path.relpath(root_of(cls.__module__, definition[0])))
