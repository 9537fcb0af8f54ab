"""Hands out the keys of a foreign config, and knows which of them nobody has taken."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from compressai_runner.config.reading import leaves
from compressai_runner.config.references import map_values

NO_COUNTERPART = "there is no counterpart here. To train without it, add ++KEY=null."


@dataclass(frozen=True)
class Unresolved:
    """Stands for a value that could not be worked out."""

    reason: str


class Refusal(NamedTuple):
    value: Any
    reason: str


@dataclass
class Keys:
    """One section of a config. A key is removed when it is taken."""

    values: dict[Any, Any]
    #: The section's dotted key, with a dot at the end.
    prefix: str = ""
    #: The values that the user has typed as overrides.
    typed: set[str] = field(default_factory=set)
    #: The keys that others take their values from.
    variables: set[str] = field(default_factory=set)
    #: What cannot be translated, by dotted key. All the sections of a config share it.
    refused: dict[str, Refusal] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        """Yield the keys that are not null."""
        return iter([name for name, value in self.values.items() if value is not None])

    def __getitem__(self, name: Any) -> "Keys":
        """Return a section, which is empty if it is not there. A list's keys are its indices."""
        if isinstance(section := self.values.get(name), list):
            section = self.values[name] = dict(enumerate(section))
        values = section if isinstance(section, dict) else {}
        return replace(self, values=values, prefix=f"{self.prefix}{name}.")

    def take(self, name: str, default: Any = None) -> Any:
        """Return a key's value, or the default if it is absent or has to be refused."""
        value, faults = self.values.pop(name, default), []

        def check(_: str, each: Any) -> None:
            if isinstance(each, Unresolved):
                faults.append(each.reason)
            elif "${" in str(each):  # which our own config would take for `${env:NAME}`
                faults.append("its value still holds an interpolation. Write the value out.")

        map_values(check, value)
        if faults:
            self.refuse(name, None, faults[0])
        return default if faults else value

    def rest(self) -> dict[str, Any]:
        """Take all that is left, as the arguments of a component."""
        self.expect("type", None, NO_COUNTERPART)  # it would name another component
        found = {name: self.take(name) for name in list(self.values)}
        for key, value in leaves(found):
            if value is None:  # which in our configs means the default
                self.refuse(key, None, "null cannot be passed on. Remove it, if it is the default.")
        return found

    def skip(self, *names: str) -> None:
        """Take keys that do not bear on what is trained."""
        for name in names:
            self.values.pop(name, None)

    def expect(self, name: str, wanted: Any, reason: str = "") -> None:
        """Take a key that has a counterpart only for one of its values."""
        if (value := self.take(name, wanted)) != wanted:
            self.refuse(name, value, reason or f"only {wanted} has a counterpart here. Set that.")

    def refuse(self, name: str, value: Any, reason: str) -> None:
        self.refused.setdefault(f"{self.prefix}{name}", Refusal(value, reason))

    def refuse_rest(self) -> None:
        """Refuse each key that has a value which nothing has used."""
        used = tuple(f"{variable}." for variable in self.variables)
        for key, value in leaves(self.values):
            if value not in (None, {}, []) and not f"{key}.".startswith(used):
                self.refuse(key, value, NO_COUNTERPART)
