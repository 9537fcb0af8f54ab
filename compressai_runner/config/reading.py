"""Reads YAML into plain data, and records where each key came from.

Stock PyYAML follows YAML 1.1: it reads `1e-4` as text, `12:30` as 750 and `no` as false, and keeps
the last of two equal keys. So PyYAML only parses here, and this module decides what scalars mean.
"""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from compressai_runner.config.references import Reference, is_private
from compressai_runner.config.upgrading import upgraded
from compressai_runner.support.environment import REFERENCE, keep_private
from compressai_runner.support.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
# Aliases can expand a small file to a huge text, so the expanded size is limited too.
_MAX_CHARACTERS = 10 * MAX_BYTES

# These keys' values stay exactly as typed, so `name: 0.010` and `path: 2020` are not numbers.
_TEXT_KEYS = {"name", "root", "path", "type", "init_from", "load_from", "experiment"}
# These are overrides, which are expanded when they are read as such.
_READ_LATER = ("study", "warm_start", "overrides")
_NULLS = {"", "~", "null", "Null", "NULL", "None"}  # not `none`, as in `norm: none`
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(?P<exponent>[eE][-+]?\d+)?")
_LIKE_A_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")
# Braces would end a flow mapping, so `${env:X}` is masked with private-use characters to parse it.
_MASKED = re.compile("\ue000(\\w+)\ue001")


@dataclass
class Layer:
    """Settings from one or more sources. `origins` maps dotted keys to `file:line`."""

    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    #: For an override or a swept value, the dotted key that it sets.
    key: str = ""
    references: list[Reference] = field(default_factory=list)


def read_file(path: Path, expand: bool = True) -> Layer:
    """Read one YAML config file as a layer, without following its `base`.

    Without `expand`, each `${env:NAME}` stays as it is written, and the variable need not be set.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes; is it really a config?")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    reader = _Reader(str(path), numbered=True, expand=expand)
    try:
        if not isinstance(data := reader.read(text, ()), dict):
            raise InputError(f"{path} must hold `key: value` lines, such as `steps: 1000`.")
    except InputError as error:
        raise InputError(f"{error}{_odd_space_hint(text)}") from None
    return reader.layer(upgraded(data) if data.get("format_version") in (1, 2) else data)


def read_override(argument: str) -> Layer:
    """Parse a command-line override: `a.b=1` becomes the layer `{a: {b: 1}}`."""
    key, equals, text = argument.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise InputError(f"'{argument}' is not an override. Write key=value, as in steps=1000.")
    reader = _Reader("command line", numbered=False)
    if not text.strip():
        raise InputError("the value is empty. To remove an entry, set it to null.", key)
    # The shell has handled quoting, so only a value that opens a bracket or quote is read as YAML.
    is_text = path[-1] in _TEXT_KEYS and path[0] != "sweep"
    structured = text.lstrip()[0] in ("\"'" if is_text else "[{\"'")
    data = reader.read(text, path) if structured else reader.scalar(_mask(text), True, path)
    for depth in range(len(path), 0, -1):
        data = {path[depth - 1]: data}
        reader.origins[".".join(path[:depth])] = reader.source
    return replace(reader.layer(data), key=".".join(path))


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of nested mappings."""
    if isinstance(value, dict) and (value or not key):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _odd_space_hint(text: str) -> str:
    """Return a hint about the first character that only looks like a space, or "" if none does.

    Text pasted from a web page looks right, so YAML's own error would not help.
    """
    if not (found := _LIKE_A_SPACE.search(text)):
        return ""
    line = text.count("\n", 0, found.start()) + 1
    return f" Line {line} holds a {unicodedata.name(found[0]).lower()}; type a plain space."


def _mask(text: str) -> str:
    return REFERENCE.sub("\ue000\\1\ue001", text)


def _unmask(text: str) -> str:
    return _MASKED.sub(r"${env:\1}", text)


def parse_scalar(text: str) -> Any:
    """Return the number or the flag that unquoted text means, or else the text."""
    word = text.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    if len(word) > 100:
        return text
    if _INTEGER.fullmatch(word):
        return int(word)
    if match := _FLOAT.fullmatch(word):
        number = float(word)
        return int(number) if match["exponent"] and number.is_integer() else number
    return float(word.replace(".", "")) if word in (".inf", "-.inf") else text


class _TooLarge(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """A YAML loader that stops at the size limits, since PyYAML takes many seconds a megabyte."""

    _values = _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += not (isinstance(parent, yaml.MappingNode) and index is None)  # not a key
        if self._values > MAX_VALUES or self._depth > MAX_DEPTH:
            raise _TooLarge
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Reader:
    def __init__(self, source: str, numbered: bool, expand: bool = True) -> None:
        self.source = source
        self.numbered = numbered
        self.expand = expand
        self.references: list[Reference] = []
        self.origins: dict[str, str] = {}
        self.values = self.characters = 0

    def read(self, text: str, path: tuple[str, ...]) -> Any:
        try:
            node = yaml.compose(_mask(text), _Loader)
            return None if node is None else self._convert(node, path, depth=0)
        except yaml.MarkedYAMLError as error:
            cure = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
            where = self._place(error.problem_mark)
            raise InputError(f"{where}: not valid YAML: {error.problem}.{cure}") from None
        except _TooLarge:
            raise InputError(
                f"{self.source}: over {MAX_VALUES:,} values, {_MAX_CHARACTERS:,} characters or "
                f"{MAX_DEPTH} levels, with its aliases written out. Simplify it."
            ) from None
        except yaml.YAMLError as error:
            raise InputError(f"{self.source}: not valid YAML: {error}") from None

    def scalar(self, text: str, plain: bool, path: tuple[str, ...]) -> Any:
        if plain and text.strip() in _NULLS:
            return None
        if "${" in text:
            raise self._error("the only interpolation is ${env:NAME}.", path)
        written = _unmask(text)
        if written != text and (not self.expand or path == _READ_LATER):
            if not self.expand:
                keep_private(written)
            return written
        expanded = _MASKED.sub(lambda match: self._variable(match[1], path), text)
        key = ".".join(path).rpartition(".")[2]  # a sweep's keys hold dots
        value = parse_scalar(expanded) if plain and key not in _TEXT_KEYS else expanded
        meant = value if key in _TEXT_KEYS else parse_scalar(expanded)  # a number may be quoted
        if written != text and is_private(".".join(path), meant):
            self.references.append(Reference(key, value, written))
            self.references[-1].keep_private()
        return value

    def layer(self, data: dict[str, Any]) -> Layer:
        """Return `data` as a layer, with the keys under `sweep` flattened to dotted keys.

        Layers can then be merged whether they write those keys nested or dotted.
        """
        if isinstance(data.get("sweep"), dict):
            axes = list(leaves(data["sweep"]))
            data["sweep"] = dict(axes)
            for key, count in Counter(key for key, _ in axes).items():
                if count > 1:
                    raise self._error("this key is set twice. Keep one.", ("sweep", key))
        return Layer(data, self.origins, references=self.references)

    def _variable(self, name: str, path: tuple[str, ...]) -> str:
        if not os.environ.get(name):
            raise self._error(f"the environment variable {name} is not set. Export it.", path)
        return os.environ[name]

    def _convert(self, node: yaml.Node, path: tuple[str, ...], depth: int) -> Any:
        self.values += 1
        self.characters += sum(map(len, path)) + len(node.value)
        if self.values > MAX_VALUES or self.characters > _MAX_CHARACTERS or depth > MAX_DEPTH:
            raise _TooLarge
        if not re.fullmatch(r"tag:yaml\.org,2002:[a-z]+", node.tag):
            raise self._error(f"tags such as {node.tag} are not supported. Use `type:`.", path)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, path, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        assert isinstance(node, yaml.ScalarNode)
        return self.scalar(node.value, node.style is None, path)

    def _mapping(self, node: yaml.Node, path: tuple[str, ...], depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = self._place(key.start_mark)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a plain name.")
            if key.value == "<<":
                merged = self._convert(value, path, depth + 1)
                for mapping in merged if isinstance(merged, list) else [merged]:
                    if not isinstance(mapping, dict):
                        raise InputError(f"{where}: `<<` takes mappings only.")
                    inherited = mapping | inherited
                continue
            name = _unmask(key.value)
            child = (*path, name)
            self.origins[".".join(child)] = where
            if name in own:
                raise self._error("this key is set twice. Keep one.", child)
            own[name] = self._convert(value, child, depth + 1)
            if isinstance(value, yaml.ScalarNode) and not value.value and value.style is None:
                # A forgotten value or a wrong indent must not remove an entry unnoticed.
                raise self._error("no value. Write one, or {} for the defaults, or null.", child)
        return inherited | own

    def _place(self, mark: Any) -> str:
        return f"{self.source}:{mark.line + 1}" if self.numbered and mark else self.source

    def _error(self, message: str, path: tuple[str, ...]) -> InputError:
        key = ".".join(path)
        return InputError(f"{self.origins.get(key, self.source)}: {key}: {message}")
