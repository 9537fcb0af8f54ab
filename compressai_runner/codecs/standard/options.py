"""A standard codec's options, which are the keyword-only parameters of what builds it."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from compressai_runner.config.schema import explain
from compressai_runner.support.errors import InputError, suggest
from compressai_runner.support.files import typed_path

# A comma ends a value only if a key follows, so that a path may hold one.
_NEXT_KEY = re.compile(r",(?=\s*[\w-]+\s*=)")


class Option(NamedTuple):
    """Holds an option's name, the annotation that says what it takes, and its default."""

    name: str
    kind: Any
    default: Any

    @property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def is_path(self) -> bool:
        return self.kind is Path or Path in get_args(self.kind)

    @property
    def is_free_text(self) -> bool:
        """Whether a value may be something other than a choice, a number or a switch."""
        plain = get_args(self.kind)[0] if get_origin(self.kind) is Annotated else self.kind
        return not self.choices and plain not in (int, float, bool)

    def parse(self, text: str) -> Any:
        """Return the value that a source's text means."""
        if not text:
            raise InputError(f"{self.name} has no value. Give one, or leave it out.")
        if self.is_path:
            return Path(os.path.abspath(typed_path(text)))
        if not self.choices:
            try:
                return TypeAdapter(self.kind).validate_python(text)
            except ValidationError as error:
                raise explain(error, self.name, []) from None
        words = {_text_of(choice).lower(): choice for choice in self.choices}
        for word in (text.lower(), text.replace(":", "")):  # 4:4:4 is 444
            if word in words:
                return words[word]
        raise InputError(f"{self.name} cannot be '{text}'. Choose from: {', '.join(words)}.")


class Options:
    """Reads, writes and labels the options of one codec's factory."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        found = (p for p in _parameters(factory) if p.kind is p.KEYWORD_ONLY)
        self.by_key = {p.name.lower(): Option(p.name, _kind(p), p.default) for p in found}

    def given(self, text: str) -> list[tuple[Option, str]]:
        """Split `key=value,key=value` into each option and its value's text."""
        if not text.strip():
            return []
        found: dict[str, tuple[Option, str]] = {}
        for pair in _NEXT_KEY.split(text):
            word, _, value = pair.partition("=")
            if (key := word.strip().lower().replace("-", "_")) not in self.by_key:
                raise InputError(f"there is no option '{word}'. {suggest(key, self.by_key)}")
            if key in found:
                raise InputError(f"{key} is given twice. Keep one.")
            found[key] = self.by_key[key], value.strip()
        return [*found.values()]

    def parse(self, text: str) -> dict[str, Any]:
        """Return the factory's keyword arguments for `key=value,key=value`."""
        values = {option.name: option.parse(value) for option, value in self.given(text)}
        for option in self.by_key.values():
            if option.default is inspect.Parameter.empty and option.name not in values:
                raise InputError(f"it needs the option {option.name}. Add :{option.name}=...")
        return values

    def spelled(self, values: Mapping[str, Any]) -> str:
        """Return these options as a source has them. Equal options give equal text."""
        texts = {option.name: _text_of(value) for option, value in self._stated(values)}
        if text := next(filter(_NEXT_KEY.search, texts.values()), None):
            raise InputError(f"{text} would be read as two options. Rename it.")
        return ",".join(f"{name}={text}" for name, text in texts.items())

    def label(self, title: str, values: Mapping[str, Any]) -> str:
        """Return a curve's name, such as `AVIF (psnr, speed 4)`. Paths are too long for it."""
        words = []
        for option, value in self._stated(values):
            if isinstance(value, bool):
                words.append(option.name if value else f"no {option.name}")
            elif option.choices and isinstance(value, str):
                words.append(value)
            elif not option.is_path:
                words.append(f"{option.name} {value}")
        return f"{title} ({', '.join(words)})" if words else title

    def _stated(self, values: Mapping[str, Any]) -> list[tuple[Option, Any]]:
        """List the options that are not at their defaults, and the choice of `tune` in any case."""
        return [
            (option, values.get(option.name, option.default))
            for option in self.by_key.values()
            if (option.name in values and values[option.name] != option.default)
            or (option.name == "tune" and option.choices)
        ]


def _parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    for evaluated in (True, False):
        try:
            return [*inspect.signature(factory, eval_str=evaluated).parameters.values()]
        except Exception:  # an annotation that only a type checker can resolve, or no signature
            continue
    return []


def _kind(parameter: inspect.Parameter) -> Any:
    """Return a parameter's annotation, or else the type of its default."""
    if parameter.annotation is not parameter.empty and not isinstance(parameter.annotation, str):
        return parameter.annotation
    return type(parameter.default) if type(parameter.default) in (int, float, bool) else str


def _text_of(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
