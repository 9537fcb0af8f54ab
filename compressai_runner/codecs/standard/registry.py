"""The codecs that a source such as `webp:20,50,80` or `avif:20,50:speed=4` can name."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard.options import Options
from compressai_runner.support.errors import InputError, blaming, describe, suggest

Factory = TypeVar("Factory", bound=Callable[..., Codec])

# As in `avif:20,tune=psnr`, `avif:tune=psnr:20,50` and `avif:20:50`.
_MISPLACED_NUMBERS = re.compile(r"^[\d.\s]+(,|:|$)|:[\d.\s]+,[\d.,\s]+$")


class _Entry(NamedTuple):
    name: str
    title: str
    settings: Sequence[float]
    build: Callable[..., Codec]


class Source(NamedTuple):
    """Holds the three parts of `NAME:1,2,3:key=value,key=value` as text. Two may be empty."""

    word: str
    numbers: str
    options: str

    @classmethod
    def split(cls, text: str) -> "Source":
        word, _, rest = text.partition(":")
        numbers, _, options = rest.partition(":")
        if "=" in numbers:
            numbers, options = "", rest
        return cls(word.strip(), numbers.strip(), options)

    def __str__(self) -> str:
        return ":".join(filter(None, self))


class CodecRegistry:
    """The codecs whose rate is set by one number, by name. `@CODECS.register(name)` adds one."""

    def __init__(self) -> None:
        #: By each name and alias, in lower case.
        self.entries: dict[str, _Entry] = {}
        self.built_in: set[str] = set()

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
            called once for each number, which is an `int` if it is whole. Its keyword-only
            parameters are the codec's options, as in `name:1,2,3:speed=4`.

        Raises:
            ValueError: If a name is that of a built-in codec, or has other characters.
        """
        words = [word.lower() for word in (name, *aliases)]
        for word in words:
            if word in self.built_in:
                raise ValueError(f"'{word}' is built in. Choose another name, such as 'my-{word}'.")
            if not re.fullmatch(r"[\w-]+", word):
                raise ValueError(f"'{word}' is not of letters, digits, _ and -. Choose another.")

        def decorator(factory: Factory) -> Factory:
            self.entries |= dict.fromkeys(words, _Entry(name, title or name, settings, factory))
            return factory

        return decorator

    def __contains__(self, source: str) -> bool:
        return source.partition(":")[0].strip().lower() in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(entry.name for entry in self.entries.values()))


CODECS = CodecRegistry()


def standard_codecs(source: str) -> list[Codec]:
    """Build one codec for each number in a source such as `jpeg:20,50`, or for its usual ones.

    Each one's `origin` has its own source and its curve's label. Both state the options.
    """
    parts = Source.split(source)
    if (entry := CODECS.entries.get(parts.word.lower())) is None:
        raise InputError(f"there is no codec '{parts.word}'. {suggest(parts.word, CODECS)}")
    if _MISPLACED_NUMBERS.search(parts.options):
        raise InputError(f"{source}: write it in this order: {entry.name}:1,2,3:key=value.")
    options = Options(entry.build)
    with blaming(source):
        values = options.parse(parts.options)
    if not (settings := numbers_of(parts.numbers, source) or entry.settings):
        example = Source(entry.name, "1,2,3", parts.options)
        raise InputError(f"{source} has no usual settings. Give some, as in {example}.")
    codecs = []
    for setting in settings:
        try:
            codecs.append(codec := entry.build(setting, **values))
        except Exception as error:
            cause = error if isinstance(error, InputError) else describe(error)
            raise InputError(f"{source}: {cause}") from error
        if not isinstance(codec, Codec):
            raise InputError(f"{source} gives a {type(codec).__name__}. Subclass Codec.")
        # An outside encoder learns its title and its programs' place only as it is built.
        title = getattr(codec, "found_title", entry.title)
        stated = values | getattr(codec, "found_options", {})
        own = Source(entry.name, str(setting), options.spelled(stated))
        codec.origin = {"source": str(own), "label": options.label(title, values)}
    return codecs


def runs_programs(source: str) -> bool:
    """Return whether a source may run an outside program, or read a file that its text names.

    Such a source must not be opened on the word of a result file, which may be anybody's. That is
    any codec with a path among its options, and any source that gives an option as free text, since
    a user's codec may take that for a program. Nothing is opened to find this out.
    """
    parts = Source.split(source)
    if (entry := CODECS.entries.get(parts.word.lower())) is None:
        return False
    options = Options(entry.build)
    if any(option.is_path for option in options.by_key.values()):
        return True
    try:
        return any(option.is_free_text for option, _ in options.given(parts.options))
    except InputError:  # which opening it raises too, before anything is built
        return False


def numbers_of(listed: str, source: str) -> list[float]:
    """Parse the numbers after a source's colon, without repeats."""
    try:
        numbers = [float(word) for word in listed.split(",") if word.strip()]
    except ValueError:
        raise InputError(f"{source}: give numbers with commas between them, as in 1,2,3.") from None
    return list(dict.fromkeys(int(n) if n.is_integer() else n for n in numbers))
