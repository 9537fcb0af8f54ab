"""Finds the definitions that some classes and functions rest on, by reading their source.

Nothing is run, so the same answer comes from a working copy and from the copy that a run kept.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from compressai_runner.support.digests import short_digest
from compressai_runner.user_code.statements import Import
from compressai_runner.user_code.syntax import Dotted, Statement, names_in

# With these, a module can reach any of its own names.
_BY_ANY_NAME = {("globals",), ("eval",), ("exec",)}


@dataclass(frozen=True)
class Name:
    """A name in a source file, which is known by its import path, such as `src/net.py`."""

    path: str
    name: str
    #: The functions that it is defined inside.
    scope: Dotted = ()

    @classmethod
    def of(cls, path: str, qualified: str) -> "Name":
        """Return the name whose statement holds the class or function with this `__qualname__`."""
        *scope, name = qualified.split(".<locals>.")
        methods = next((n for n, each in enumerate(scope) if "." in each), len(scope))
        return cls(path, [*scope, name][methods].partition(".")[0], tuple(scope[:methods]))


@dataclass
class Found:
    """What some names lead to."""

    names: set[Name] = field(default_factory=set)
    #: The dotted names that lie in none of the files, such as `torch.nn.GELU`.
    outside: set[Dotted] = field(default_factory=set)


def module_of(path: str) -> Dotted:
    return tuple(path.removesuffix(".py").removesuffix("/__init__").split("/"))


class Sources:
    """Some source files. `read` gives the content of each of the `paths`, once it is needed."""

    def __init__(self, paths: Iterable[str], read: Callable[[str], bytes]) -> None:
        self._paths = {module_of(path): path for path in paths}
        self._read = read
        self._texts: dict[str, bytes] = {}

    def reach(self, roots: Iterable[Name], changed_in: Iterable[str]) -> Found:
        """Follow the names that the roots use, and the statements that change what those hold.

        Only the files `changed_in` are searched for such statements, since none names them.
        """
        roots = sorted(roots, key=repr)
        places = {Name(path, "") for path in changed_in} | {replace(r, name="") for r in roots}
        changers = [pair for place in places for pair in self._changers(place)]
        found, seen = Found(), set()
        # A registry that only decorates a definition does not bring in all else that it holds.
        waiting, held = {(root, True) for root in roots}, set()
        while waiting:
            seen |= waiting
            held |= {name for name, with_content in waiting if with_content}
            following: set[tuple[Name, bool]] = set()
            for name, with_content in waiting:
                for each in self.statements(name):
                    for uses, wholly in (each.uses, with_content), (each.decorated_by, False):
                        used = self._resolved(name, uses)
                        following |= {(other, wholly) for other in used.names}
                        found.outside |= used.outside
            for name, changed in changers:
                owners = {each[:n] for each in changed.outside for n in range(2, len(each) + 1)}
                if changed.names & held or owners & found.outside:
                    following.add((name, True))
            waiting = following - seen
        found.names = {name for name, _ in seen}
        return found

    def digests(self, names: Iterable[Name]) -> dict[str, str]:
        """Return a digest of each name's statements, under a key such as `src/net.py:Net`."""
        found = {}
        for name in names:
            if text := ";".join(filter(None, self._texts_of(name))):
                digest = short_digest(text)
                own = ".".join((*name.scope, name.name))
                found[f"{name.path}:{digest if '<' in own else own}"] = digest
        return dict(sorted(found.items()))

    def find(self, *dotted: Dotted) -> set[Name]:
        """Return the names behind absolute dotted names."""
        return self._resolved(Name("", ""), [Import(each) for each in dotted]).names

    def statements(self, name: Name) -> list[Statement]:
        return self.names(name).get(name.name, [])

    def names(self, place: Name) -> dict[str, list[Statement]]:
        """Return all the statements of the file or the function that a name is in."""
        if place.path not in self._texts:
            self._texts[place.path] = self._read(place.path)
        return names_in(self._texts[place.path], place.scope)

    def _texts_of(self, name: Name) -> list[str]:
        """Spell a name's statements. Where the user's own names come from does not count."""
        texts = []
        for each in self.statements(name):
            if not each.imported:
                texts.append(each.text)
                continue
            target = self._absolute(name, each.imported)
            if each.imported.level or any(module[0] == target[0] for module in self._paths):
                target = target[-1:] if target[-1:] != (name.name,) else ()
            text = each.text + (f"{name.name}={'.'.join(target)}" if target else "")
            if text not in texts:
                texts.append(text)
        return texts

    def _changers(self, place: Name) -> Iterator[tuple[Name, Found]]:
        """Yield each name whose statements change other objects, with those objects."""
        for name, statements in self.names(place).items():
            changed = self._resolved(place, [c for each in statements for c in each.changes])
            called = self._resolved(place, [c for each in statements for c in each.calls])
            for other in called.names:
                if any(each.changes or not each.is_definition for each in self.statements(other)):
                    changed.names.add(other)
            changed.names = {n for n in changed.names if not self.statements(n)[-1].imported}
            if changed.names or changed.outside:
                yield replace(place, name=name), changed

    def _resolved(self, place: Name, uses: Iterable[Dotted | Import]) -> Found:
        found = Found()
        for used in uses:
            own = Found()
            if isinstance(used, Import):
                self._import(self._absolute(place, used), own, set())
            else:
                self._look_up(place, () if used in _BY_ANY_NAME else used, own, set())
            found.names |= own.names
            found.outside |= own.outside
        return found

    def _look_up(self, place: Name, dotted: Dotted, found: Found, tried: set[Name]) -> None:
        """Add what a dotted name means in a scope. With no parts, it means all of the scope."""
        names = self.names(place)
        if not dotted:
            for each in names:
                if not each.startswith("<"):
                    self._look_up(place, (each,), found, tried)
            return
        if (name := replace(place, name=dotted[0])) in tried:  # imports may form a ring
            return
        tried.add(name)
        if name.name in names:
            found.names.add(name)
            imports, rest = names[name.name], dotted[1:]
        elif place.scope:
            return self._look_up(replace(place, scope=place.scope[:-1]), dotted, found, tried)
        else:
            imports, rest = names.get("*", []), dotted
        for statement in imports:
            if statement.imported:
                self._import((*self._absolute(place, statement.imported), *rest), found, tried)

    def _import(self, dotted: Dotted, found: Found, tried: set[Name]) -> None:
        before = len(found.names)
        for n in range(len(dotted), 0, -1):
            if path := self._paths.get(dotted[:n]):
                self._look_up(Name(path, ""), dotted[n:], found, tried)
                if len(found.names) > before:
                    return
        found.outside.add(dotted)

    def _absolute(self, place: Name, imported: Import) -> Dotted:
        package = place.path.split("/")[: -imported.level] if imported.level else []
        return (*package, *imported.parts)
