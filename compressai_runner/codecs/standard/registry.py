"""The codecs that a source such as `webp:20,50,80` can name."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from compressai_runner.codecs.codec import Codec
from compressai_runner.support.errors import InputError, describe, suggest

Factory = TypeVar("Factory", bound=Callable[[Any], Codec])


class _Entry(NamedTuple):
    name: str
    title: str
    settings: Sequence[float]
    build: Callable[[Any], Codec]


class CodecRegistry:
    """The codecs whose rate is set by one number, by name. `@CODECS.register(name)` adds one."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._built_in: set[str] = set()

    def register(
        self,
        name: str,
        *,
        settings: Sequence[float] = (),
        title: str | None = None,
        aliases: Sequence[str] = (),
    ) -> Callable[[Factory], Factory]:
        """Make `name:1,2,3` a source, wherever a standard codec can be named.

        Args:
            name: Letters, digits, `_` and `-`. Sources may write it in any case.
            settings: The numbers to take when a source gives none.
            title: The curve's name in tables and figures. By default, `name`.
            aliases: Further names.

        Returns:
            A decorator for a `Codec` class, or for a function that returns a `Codec`. It is
            called once for each number, which is an `int` if it is whole.

        Raises:
            ValueError: If a name is that of a built-in codec, or has other characters.
        """
        words = [word.lower() for word in (name, *aliases)]
        for word in words:
            if word in self._built_in or not re.fullmatch(r"[\w-]+", word):
                raise ValueError(f"'{word}' is built in, or is not a plain word. Choose another.")

        def decorator(factory: Factory) -> Factory:
            self._entries |= dict.fromkeys(words, _Entry(name, title or name, settings, factory))
            return factory

        return decorator

    def __contains__(self, source: str) -> bool:
        return source.partition(":")[0].strip().lower() in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(entry.name for entry in self._entries.values()))


CODECS = CodecRegistry()


def standard_codecs(source: str) -> list[Codec]:
    """Build one codec for each number in a source such as `jpeg:20,50`, or for its usual ones."""
    word, _, listed = source.partition(":")
    if (entry := CODECS._entries.get(word.strip().lower())) is None:
        raise InputError(f"there is no codec '{word}'. {suggest(word, CODECS)}")
    if not (settings := numbers_of(listed, source) or entry.settings):
        raise InputError(f"{source} has no usual settings. Give some, as in {entry.name}:1,2,3.")
    codecs = []
    for setting in settings:
        try:
            codecs.append(codec := entry.build(setting))
        except Exception as error:
            cause = error if isinstance(error, InputError) else describe(error)
            raise InputError(f"{source}: {cause}") from error
        if not isinstance(codec, Codec):
            raise InputError(f"{source} gives a {type(codec).__name__}. Subclass Codec.")
        codec.origin = {"source": f"{entry.name}:{setting}", "label": entry.title}
    return codecs


def numbers_of(listed: str, source: str) -> list[float]:
    """Parse the numbers after a source's colon, without repeats."""
    try:
        numbers = [float(word) for word in listed.split(",") if word.strip()]
    except ValueError:
        raise InputError(f"{source}: give numbers with commas between them, as in 1,2,3.") from None
    return list(dict.fromkeys(int(n) if n.is_integer() else n for n in numbers))
