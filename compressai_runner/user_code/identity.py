"""Says which code a run's model, task and loss consist of, so that a change to it is noticed."""

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from compressai_runner.support.digests import short_digest
from compressai_runner.support.errors import is_users_file
from compressai_runner.support.extras import installed_version
from compressai_runner.user_code import forks
from compressai_runner.user_code.main_module import COPY, Excerpt, is_notebook
from compressai_runner.user_code.reach import Name, Sources, module_of
from compressai_runner.user_code.sources import definitions_of, modules_of, root_of, source_files
from compressai_runner.user_code.syntax import syntax_of

#: What the installed CompressAI's files are listed under, as against those of a paper's fork.
INSTALLED = "installed "
_NOTEBOOK = "the notebook"

#: Objects, by the part of a run that they make up, such as `model`, `task` or `loss`.
Parts = Mapping[str, Iterable[Any]]

# Each loaded file's module spec, and the text that the file had when that spec was first seen.
_first_seen: dict[Path, tuple[Any, bytes]] = {}


class CodeId(BaseModel):
    """The code behind some weights. docs/reference/formats.md describes it, as `trained_code`."""

    #: For each part, a digest of each definition that it rests on, under `file.py:Name`.
    parts: dict[str, dict[str, str]] = {}
    #: The digests of other definitions that the weights were trained with before.
    earlier: list[str] = []
    #: CompressAI's release, and whether it is a checkout, whose code is then the user's own.
    compressai: str | None = None
    is_checkout: bool = False

    @property
    def digest(self) -> str | None:
        """A short text that is equal for equal code, or None if all of the code is stock."""
        digests = sorted({*self.own_digests().values(), *self.earlier})
        return short_digest(" ".join(digests)) if digests else None

    def changed_files(self, now: "CodeId", parts: Iterable[str] | None = None) -> list[str]:
        """List the files in which the parts that both have differ. Moving code is no change."""
        ignored: tuple[str, ...] = () if self.compressai == now.compressai else (INSTALLED,)
        files: set[str] = set()
        for part in self.parts.keys() & now.parts.keys() & set(parts or self.parts):
            pair = self.parts[part], now.parts[part]
            if _homes_in(pair[0]) != _homes_in(pair[1]):  # only what stayed in place compares
                shared = pair[0].keys() & pair[1].keys()
                pair = {key: pair[0][key] for key in shared}, {key: pair[1][key] for key in shared}
            added, removed = (
                {key for key in a if a[key] not in b.values() and not key.startswith(ignored)}
                for a, b in (pair[::-1], pair)
            )
            keys = added | removed
            # An edit may bring in or drop other files' definitions, but it is the one to name.
            keys = (added & removed) or {k for k in keys if not k.startswith(INSTALLED)} or keys
            files.update(map(path_in, keys))
        return sorted(files)

    def followed_by(self, now: "CodeId") -> "CodeId":
        """Return the code behind these weights once they have gone on with the code `now`."""
        own = now.own_digests()
        left = {
            f"was {digest}" if key in own or key in self.parts.get("model", ()) else digest
            for key, digest in self.own_digests().items()
            if digest not in own.values()
        }
        return now.model_copy(update={"earlier": sorted({*self.earlier, *left})})

    def own_digests(self) -> dict[str, str]:
        found = {key: digest for part in self.parts.values() for key, digest in part.items()}
        return {k: v for k, v in found.items() if self.is_checkout or not k.startswith(INSTALLED)}


def _homes_in(digests: Mapping[str, str]) -> list[bool]:
    """Return whether any of the code is a notebook's, and whether any is a copy of `__main__`."""
    return [any(key.startswith(home) for key in digests) for home in (_NOTEBOOK, COPY)]


def path_in(key: str) -> str:
    """Return the file in the key of a definition."""
    return key.rpartition(":")[0].removeprefix(INSTALLED)


def model_parts(model: Any, factory: Any) -> dict[str, list[Any]]:
    """Return the parts of a model: itself, and the function that built it, if one did."""
    return {"model": [model], "factory": [factory] if inspect.isfunction(factory) else []}


def code_of(parts: Parts, texts: Mapping[str, bytes] | None = None) -> CodeId:
    """Identify the code of these objects. `texts` stand in for the files of those paths."""
    library = compressai_files()
    found = {part: _digests(list(objects), library, texts or {}) for part, objects in parts.items()}
    return CodeId(
        parts={part: digests for part, digests in found.items() if digests or part == "model"},
        compressai=_compressai_release(),
        is_checkout=any(map(is_users_file, map(str, library.values()))),
    )


def own_files(*objects: Any) -> dict[str, Path]:
    """Return the user's files behind these objects, by their import paths.

    A model that was installed as a package counts too, but not the libraries that it uses.
    """
    found = source_files(*objects)
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in objects}
    for name, file in modules_of(*objects).items():
        if name.partition(".")[0] in packages and not is_users_file(str(file)):
            found[file.relative_to(root_of(name, file)).as_posix()] = file
    return found


def texts_of(files: Mapping[str, Path]) -> dict[str, bytes]:
    """Return the files' texts. An edit does not count until its module has been loaded again."""
    found = {}
    for path, file in files.items():
        spec = object()  # a module that is not loaded yet will have the file as it is then
        for module in map(sys.modules.get, ("__main__", ".".join(module_of(path)))):
            if module and _resolved(getattr(module, "__file__", None) or "") == file:
                spec = module.__spec__
        if file not in _first_seen or _first_seen[file][0] is not spec:
            _first_seen[file] = spec, file.read_bytes()
        found[path] = _first_seen[file][1]
    return found


def compressai_files() -> dict[str, Path]:
    """Return the installed CompressAI's files by their import paths, if it has been imported."""
    places = getattr(sys.modules.get(forks.PACKAGE), "__path__", ())
    return _files_in(next(iter(places))) if places else {}


@functools.cache
def _files_in(package: str) -> dict[str, Path]:
    folder = Path(package).resolve()
    names = (file.relative_to(folder).as_posix() for file in folder.rglob("*.py"))
    return {f"{forks.PACKAGE}/{name}": folder / name for name in names}


@functools.cache
def _compressai_release() -> str | None:
    return installed_version(forks.PACKAGE)


def _digests(
    objects: list[Any], library: dict[str, Path], instead: Mapping[str, bytes]
) -> dict[str, str]:
    files, definitions = own_files(*objects), definitions_of(*objects)
    texts = texts_of(files)
    own = Sources(files, lambda path: instead.get(path, texts[path]))
    reached = own.reach(_names(definitions, files), files)
    found = own.digests(reached.names) | _typed_in(definitions)
    theirs = Sources(library, lambda path: library[path].read_bytes())
    used = theirs.find(*(name for name in reached.outside if len(name) > 1))
    names = theirs.reach(_names(definitions, library) | used, ()).names
    return found | {INSTALLED + key: digest for key, digest in theirs.digests(names).items()}


def _names(definitions: list[Any], files: Mapping[str, Path]) -> set[Name]:
    paths = {file: path for path, file in files.items()}
    found = set()
    for each in definitions:
        file = getattr(sys.modules.get(getattr(each, "__module__", "")), "__file__", None)
        if file and (path := paths.get(_resolved(file))):
            found.add(Name.of(path, each.__qualname__))
    return found


@functools.cache
def _resolved(file: str) -> Path:
    return Path(file).resolve()


def _typed_in(definitions: list[Any]) -> dict[str, str]:
    """Digest what a notebook defines. Its variables do not count, since lambda may be one."""
    sources = Excerpt(definitions).sources if is_notebook() else {}
    return {
        f"{_NOTEBOOK}:{name}": short_digest(syntax_of(text.encode()) or name)
        for name, text in sources.items()
    }


def notebook_texts(*objects: Any) -> dict[str, bytes]:
    """Return what a notebook defines of these objects, as a file, if it defines any of them."""
    excerpt = Excerpt(definitions_of(*objects) if is_notebook() else [])
    return {"notebook.py": excerpt.text.encode()} if excerpt.sources else {}
