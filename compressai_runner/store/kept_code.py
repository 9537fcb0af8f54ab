"""Says which code trained a run, and refuses to score its weights with other code.

A checkpoint records that code. For one from an earlier release, it is worked out from the hashes of
its files and from the copies in its run's folder.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from compressai_runner.config.reading import leaves
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config
from compressai_runner.support.console import listed
from compressai_runner.support.digests import short_digest
from compressai_runner.support.environment import expanded
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import write_text
from compressai_runner.support.secrets import HIDDEN, line_of_secret
from compressai_runner.user_code import forks, identity
from compressai_runner.user_code.identity import CodeId, Parts
from compressai_runner.user_code.importing import search_in
from compressai_runner.user_code.main_module import COPY, Excerpt
from compressai_runner.user_code.reach import Name, Sources, module_of

#: The key of a `CodeId` in a checkpoint, and of its digest in run.json.
KEY = "trained_code"
#: The parts whose code decides what given weights score.
SCORING = ("model", "factory", "task")
#: The key, in a checkpoint and in run.json, of the specs that build a run from Python again.
BUILT_FROM = "built_from"
USE_THE_FLAG = "give --edited-code to `evaluate` or `export` to take the code as it is now"

_NAMES_CODE = re.compile(
    r"(stages\.[^.]+\.)?(model|models\.[^.]+|runner|task|task\.loss)(\.type)?",
)


def trained_code(folder: RunFolder) -> str | None:
    """Return the `code` of a run's points: None if it is all stock, or if it cannot be known."""
    record = folder.read_record()
    return record[KEY] if KEY in record else _from_copies(folder, record.get("step", 0)).digest


def code_in(checkpoint: Mapping[str, Any], path: Path, parts: Parts) -> CodeId:
    """Return the code that trained a checkpoint of ours. `parts` are what it is loaded into."""
    if KEY not in checkpoint:
        return _migrated(checkpoint, _folder_of(path), parts)
    try:
        return CodeId.model_validate(checkpoint[KEY])
    except ValidationError:
        raise InputError(f"{path} has no valid '{KEY}'.") from None


def refusal(checkpoint: Mapping[str, Any], path: Path, files: list[str], cure: str) -> InputError:
    """Return the error for weights whose code has changed in these files. `cure` is another way."""
    attempts = _attempts(_folder_of(path), checkpoint.get("step") or 0)
    hashes = [checkpoint.get("sources", {}).get(file) for file in files]
    copies = [
        str(copy)
        for attempt in attempts[-1:]
        for copy in sorted(attempt.glob("source/*.py"))
        if copy.name in map(copy_name, files) or file_digest(copy.read_bytes()) in hashes
    ]
    restore = (
        f"Restore it from {listed(copies)}" if copies else "No copy is kept with them. Restore it"
    )
    return InputError(
        f"the code in {listed(files)} is not the one that trained the weights in {path}. "
        f"{restore}, or {cure}."
    )


def keep_excerpt(folder: RunFolder, excerpt: Excerpt) -> str:
    """Write code from a notebook or a script into the run's folder, and return its module."""
    if excerpt.missing:
        raise InputError(f"its code uses `{excerpt.missing[0]}`, which cannot be copied to a file")
    if line_of_secret(excerpt.text):
        raise InputError("its code seems to hold a password, a token or a private path")
    module = _module_of(excerpt.text.encode())
    write_text(folder.code / f"{module}.py", excerpt.text)
    return module


def lost_excerpt(folder: RunFolder, kind: str) -> Path | None:
    """Return the file of `keep_excerpt` that a `type` names, if it is gone or has been edited."""
    file = folder.code / f"{kind.partition('.')[0]}.py"
    is_whole = file.is_file() and _module_of(file.read_bytes()) == file.stem
    return file if kind.startswith(COPY) and not is_whole else None


def _module_of(text: bytes) -> str:
    return COPY + file_digest(text)[:12]


def search_for_code(folder: RunFolder) -> None:
    """Let imports find the code that a run names: where it lay then, and in the run's folder."""
    search_in(*(Path(expanded(each)) for each in folder.record.get("code_folders", [])))
    for file in folder.code.glob(f"{COPY}*.py"):
        search_in(folder.code)
        if not os.path.exists(getattr(sys.modules.get(file.stem), "__file__", None) or ""):
            sys.modules.pop(file.stem, None)  # another run had the same, and has moved


def copy_name(path: str) -> str:
    """Return the name of a source file's copy in `provenance/<attempt>/source`."""
    return path.replace("/", ".")


def file_digest(text: bytes) -> str:
    """Return a file's entry in a checkpoint's `sources`. Line ends do not count."""
    return short_digest(b"\n".join(text.splitlines()), 64)


def code_named_in(config: Mapping[str, Any]) -> list[str]:
    """List the types of a config's models, task, loss and runner."""
    named = (value for key, value in leaves(dict(config)) if _NAMES_CODE.fullmatch(key))
    return sorted({value for value in named if isinstance(value, str)})


def _folder_of(checkpoint: Path) -> RunFolder:
    return RunFolder(os.path.normpath(checkpoint / "../.."))


def _attempts(folder: RunFolder, step: int) -> list[Path]:
    """Return the provenance folders of the attempts whose training led to this step, in order."""
    starts = {}
    for file in folder.path.glob("provenance/*/system.json"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            starts[int(file.parent.name)] = json.loads(file.read_bytes())["step"]
    found: list[Path] = []
    for number in sorted(starts, reverse=True):
        if starts[number] < step:
            step = starts[number]
            found.insert(0, folder.path / "provenance" / str(number))
    return found


def _copies(attempt: Path) -> dict[str, bytes]:
    """Return an attempt's source files by their import paths. They were named after modules."""
    files = {
        re.sub(rf"^{forks.ALIAS}\d*", forks.PACKAGE, file.stem).replace(".", "/"): file
        for file in attempt.glob("source/*.py")
    }
    packages = {name for name in files if any(other.startswith(f"{name}/") for other in files)}
    return {
        f"{name}/__init__.py" if name in packages else f"{name}.py": file.read_bytes()
        for name, file in files.items()
    }


def _from_copies(folder: RunFolder, step: int) -> CodeId:
    """Work out a run's code from its config and the copies. A run from Python names no code."""
    code = CodeId()
    if not folder.config.exists():
        return code
    for attempt in _attempts(folder, step):
        copies = _copies(attempt)
        sources = Sources(copies, copies.__getitem__)
        names = {n for path in copies for n in sources.find(module_of(path)) if n.path == path}
        types = code_named_in(stored_config(folder))
        named = (name for name in names for each in types if _is_type(each, name, sources))
        roots = sources.find(*((*module_of(name.path), name.name) for name in named))
        # Layers that the model looks up by name show only in the list of its layers.
        listing = attempt / "model.txt"
        layers = set(re.findall(r"(\w+)\(", listing.read_text() if listing.exists() else ""))
        layers -= {name.name for name in sources.reach(roots, copies).names}
        roots |= {n for n in names if n.name in layers and sources.statements(n)[-1].is_definition}
        digests = sources.digests(sources.reach(roots, copies).names)
        code = code.followed_by(CodeId(parts={"all": digests}))
    return code


def _is_type(kind: str, name: Name, sources: Sources) -> bool:
    """Return whether a config's `type` means this definition, by its place or registered name."""
    place, _, own = kind.replace(".py:", ":").replace(":", ".").rpartition(".")
    if own == name.name and re.split(r"[./]", place)[-1] == module_of(name.path)[-1]:
        return True
    return any(kind in each.registered_as for each in sources.statements(name))


def _migrated(checkpoint: Mapping[str, Any], folder: RunFolder, parts: Parts) -> CodeId:
    """Identify the code of the same objects, with each changed file put back as it was kept."""
    hashes, attempts = checkpoint.get("sources", {}), _attempts(folder, checkpoint["step"])
    copies = _copies(attempts[-1]) if attempts else {}
    by_hash = {file_digest(text): text for text in copies.values()}
    files = identity.own_files(*(each for objects in parts.values() for each in objects))
    if identity.code_of({}).is_checkout:
        files = identity.compressai_files() | files
    kept, lost = {}, set()
    for path, text in identity.texts_of(files).items():
        if hashes.get(path) == file_digest(text):
            continue
        if hashes.get(path) in by_hash:
            kept[path] = by_hash[hashes[path]]
        elif path in copies and (path not in hashes or HIDDEN.encode() in copies[path]):
            kept[path] = copies[path]
        elif path in hashes:
            lost.add(path)
    code = identity.code_of(parts, kept)
    for digests in code.parts.values():
        for key in digests:
            if (path := identity.path_in(key)) in lost:  # so any change to the file must count
                digests[key] = hashes[path][:12]
    whole = _from_copies(folder, checkpoint["step"])
    code.earlier = [*whole.earlier, *whole.parts.get("all", {}).values()]
    if not attempts and folder.record_file.is_file():  # this is all that is known of earlier code
        edits = (each["step"] for each in folder.read_record().get("source_changes", ()))
        code.earlier += [f"edited at {step}" for step in edits if step < checkpoint["step"]]
    return code
