"""Gives each member the run that has trained what it asks for, whatever that run is called.

A run in the study's folder is used where it lies. Any other is copied there, so that extending or
scoring the member changes nobody else's run, and the study's folder stays whole.
"""

import contextlib
import functools
import itertools
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from compressai_runner.config.difference import own_defaults, settings
from compressai_runner.config.digests import DIGESTS
from compressai_runner.config.loading import load_stored
from compressai_runner.config.reading import leaves
from compressai_runner.config.recording import digests_of, recorded
from compressai_runner.experiment import check_same_run
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import find_runs, stored_digests
from compressai_runner.store.stored_defaults import EARLIER, with_stored_defaults
from compressai_runner.store.study_record import length_of
from compressai_runner.study.checking import Checker
from compressai_runner.study.member import Member, changed
from compressai_runner.support.console import plural, say
from compressai_runner.support.errors import InputError, blaming
from compressai_runner.support.files import duplicate, typed_path

_CURE = "Give this study another name (name=...). It will reuse the runs that fit."
_IMAGES = "loaders.train*.path"
# A shorter run can go on, the images are compared by their content, and the rest trains nothing.
_FREE = ("steps", "epochs", _IMAGES, "divergence.*")


class _Stored(NamedTuple):
    folder: RunFolder
    config: dict[str, Any]
    training: dict[str, Any]


class StoredRuns:
    """The runs under a study's root, each of which can become one member.

    Args:
        root: The folder to search.
        folder: The study's folder.
        checker: It has the members' loaders and code.
        exact: Keys in which a run must equal its member, even if a resume may change them.
    """

    def __init__(self, root: Path, folder: Path, checker: Checker, exact: Collection[str]) -> None:
        self._root, self._folder, self._checker, self._exact = root, folder, checker, exact
        self._taken: set[Path] = set()

    def place(self, member: Member, earlier_name: str | None = None) -> None:
        """Point a member at its run, or refuse if its folder holds another. Parents come first.

        `earlier_name` is that of the folder which it had in the last sweep.
        """
        if earlier_name and RunFolder(self._folder / earlier_name).has_results:
            member.move_to(earlier_name)
        with blaming(f"member {member.label}"):
            try:
                self._check_folder(member)
                found = None if member.folder.has_results else self._find(member, self._runs)
            except InputError:
                if not (found := self._find(member, filter(self._is_own, self._runs))):
                    raise
            if found and self._is_own(found):
                member.move_to(found.folder.path.name)
                self._check_folder(member)
            elif found:
                member.copy_of = found.folder
        self._taken.add(member.folder.path)

    @functools.cached_property
    def _runs(self) -> list[_Stored]:
        """Read the runs that have trained from a config, with those that got furthest first."""
        runs = []
        # The study's folder may be a link, which the search of the root does not follow.
        folders = {f.path: f for top in (self._root, self._folder) for f in find_runs(top)}
        for folder in folders.values():
            with contextlib.suppress(InputError, OSError):  # a damaged run is nobody's member
                config = load_stored(folder.config).data | stored_digests(folder)
                has_trained = config["phase"] != "infer" and folder.last.exists()
                if has_trained and folder.record.get("verdict") != "diverged":
                    runs.append(_Stored(folder, config, _training(config, self._exact)))
        return sorted(runs, key=lambda r: (-r.folder.record.get("step", 0), not self._is_own(r)))

    def _is_own(self, run: _Stored) -> bool:
        return run.folder.path.parent == self._folder

    def _check_folder(self, member: Member) -> None:
        """Fit a member's config to the run in its folder, or refuse that run as another."""
        stored = member.stored() or {}
        if parent := member.parent:
            # A moved or copied run keeps the path that it started from, which is not read again.
            source = stored.get("init_from", "") if member.folder.last.exists() else ""
            if Path(source).name not in (Path(each).name for each in self._places(parent)):
                source = str(parent.config.folder)
            member.config = changed(member.config, init_from=source)
        member.config = with_stored_defaults(member.config)
        check_same_run(member.config, _CURE)
        if stored and _paths(stored | stored_digests(member.folder)) != _paths(_as_stored(member)):
            has_other_images = False
            with contextlib.suppress(InputError):  # a finished study needs no training images
                has_other_images = not self._checker.has_images_of(member, member.folder)
            if has_other_images:
                raise InputError(f"{member.folder.path} was trained on other images. {_CURE}")

    def _find(self, member: Member, runs: Iterable[_Stored]) -> _Stored | None:
        usual = own_defaults(member.config)
        wanted = usual | _training(_as_stored(member), self._exact)
        earlier = {f"task.{key}": value for key, value in EARLIER.items()}
        unset = (earlier.keys() & wanted.keys()) - member.config.origins.keys()
        for run in runs:
            theirs = usual | run.training
            theirs |= {key: wanted[key] for key in unset if theirs.get(key) == earlier[key]}
            if member.parent and self._starts_from(run, member.parent):
                theirs["init_from"] = wanted["init_from"]
            is_free = run.folder.path not in self._taken
            if is_free and theirs == wanted and length_of(run.config) <= member.length:
                if not (reason := self._objection(member, run)):
                    return run
                say(f"{run.folder.path} has the settings of {member.label}, but {reason}.")
        return None

    def _objection(self, member: Member, run: _Stored) -> str | None:
        """Say why a run with a member's settings cannot stand for it, if there is a reason."""
        folder = run.folder
        if not self._is_own(run):
            if folder.is_claimed():
                return "it is in use"
            start = run.config.get("init_from") or run.config.get("load_from")
            if start and not member.parent and _is_newer(typed_path(start), folder):
                return f"{start} has been written since it began"
        try:
            if not self._checker.has_images_of(member, folder):
                return "it was trained on other images"
            if not self._checker.has_code_of(member, folder):
                return "it was trained with other code"
        except InputError as error:
            return f"it cannot be compared: {error}".rstrip(".")
        return None

    def _places(self, member: Member) -> list[str]:
        """Return where a member's run lies under the root, and where it was copied from."""
        own = os.path.relpath(member.folder.path, self._root)
        return [own, *member.folder.read_record().get("copy_of", ())]

    def _starts_from(self, run: _Stored, parent: Member) -> bool:
        """Return whether a run was fine-tuned from the one beside it that is now this member."""
        name, places = Path(run.config.get("init_from", "")).name, self._places(parent)
        origins = [os.path.relpath(run.folder.path, self._root)]
        origins += run.folder.record.get("copy_of", ())
        return any(str(Path(origin).parent / name) in places for origin in origins)

    def copy_in(self, member: Member) -> None:
        """Copy a member's run into the study's folder, if it lies elsewhere. Parents come first."""
        if source := member.copy_of:
            names = (member.label + (f"+{n}" if n else "") for n in itertools.count())
            name = next(name for name in names if not os.path.lexists(self._folder / name))
            copy = RunFolder(self._folder / f".{name}.partial")
            shutil.rmtree(copy.path, ignore_errors=True)  # left by a kill
            with source.claimed():
                skipped = shutil.ignore_patterns(".*")
                shutil.copytree(source.path, copy.path, ignore=skipped, copy_function=_copy_file)
            copy.read_record().pop("verdict", None)  # which was that of another search
            copy.note(name=name, copy_of=self._places(member))
            copy.path.rename(self._folder / name)
            member.copy_of = None
            member.move_to(name)
        if source or member.parent:
            self._check_folder(member)


def _copy_file(source: str, target: str) -> None:
    """Link checkpoints and pictures, which are only ever replaced whole. Logs are appended to."""
    if source.endswith((".pt", ".png")):
        duplicate(Path(source), Path(target))
    else:
        shutil.copy2(source, target)


def _is_newer(weights: Path, run: RunFolder) -> bool:
    """Return whether the weights that a run started from were written after it was made."""
    file = RunFolder(weights).last if weights.is_dir() else weights
    created = datetime.fromisoformat(run.record["created"]).timestamp()
    return file.exists() and int(file.stat().st_mtime) > created


def _as_stored(member: Member) -> dict[str, Any]:
    data, references = member.config.data, member.config.references
    return recorded(data, references) | {DIGESTS: digests_of(data, references)}


def _paths(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings(config).items() if fnmatchcase(key, _IMAGES)}


def _training(config: dict[str, Any], exact: Collection[str]) -> dict[str, Any]:
    """Return the settings that say what a stored config trains, by dotted key."""
    types = {key: value for key, value in leaves(config) if key.endswith(".type")}
    for key, kind in types.items():
        if kind in ("early_stop", "plateau"):  # with these, validation steers the training
            validation = (f"loaders.{n}" for n in config["loaders"] if n.startswith("valid"))
            exact = [*exact, key.removesuffix(".type"), *validation]
    if "stages" in config:  # the last checkpoint tells only of its own stage's images
        exact = [*exact, *_paths(config)]
    inside, own = tuple(f"{key}." for key in exact), settings(config)
    found: dict[str, Any] = {"counted in epochs": "epochs" in config}
    for key, value in (dict(leaves(config)) | own).items():
        matters = key in own and not any(fnmatchcase(key, free) for free in _FREE)
        if value not in (None, {}) and (matters or f"{key}.".startswith(inside)):
            found[key] = value
    return found


def plan_lines(members: list[Member], every: bool) -> Iterator[str]:
    """Say which members are reused, extended and trained: `every` one, or those found elsewhere."""
    counts = dict.fromkeys(("reused", "extended", "trained"), 0)
    width = max(len(member.label) for member in members)
    for member in members:
        unit = "epoch" if "epochs" in member.config.data else "step"
        done = member.folder.read_record().get(unit, 0)
        if member.need() != "train":
            kind, work = "reused", f"finished at {unit} {done:,}"
        elif done:
            kind, work = "extended", f"from {unit} {done:,} to {member.length:,}"
        else:
            kind, work = "trained", f"for {plural(member.length, unit)}"
        counts[kind] += 1
        if is_elsewhere := member.copy_of or member.folder.path.name != member.label:
            work += f", {'as a copy of' if member.copy_of else 'in'} {member.folder.path}"
        if every or is_elsewhere:
            yield f"  {kind:8}  {member.label:{width}}  {work}"
    yield "  in all: " + ", ".join(f"{count} {kind}" for kind, count in counts.items())
