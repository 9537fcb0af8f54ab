"""Writes the report's folder. A report replaces one whose curves it has, and no other files."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.curves.result.result import Result
from compressai_runner.reports.formats import curve_points
from compressai_runner.reports.sections import Section
from compressai_runner.support.files import (
    DamagedRecord,
    locked_in_passing,
    read_versioned,
    write_json,
)
from compressai_runner.support.outputs import Output, check_writable, planned

FORMAT_VERSION = 1
_LIST = ".report.json"
_OURS = re.compile(r"index\.html|(figures|tables)/[a-z0-9-]+\.[a-z]+")


def check_folder(out: Output, inputs: Sequence[Path]) -> None:
    """Raise InputError if no report can go into the folder, or one would replace its own input."""
    check_writable(out.path)
    out.check(_foreign)
    planned([out.path / name for name in _earlier(out.path)[0]], out.force, inputs)


def loss(folder: Path, sections: Sequence[Section]) -> str | None:
    """Say which curve of the report in a folder these sections lack. Anchors may come and go."""
    marks = {mark for section in sections for c in section.curves for mark in _marks(c, section)}
    gone = (name for name, own in _earlier(folder)[1].items() if marks.isdisjoint(own))
    name = next(gone, None)
    return f"is a report with another curve ({name})" if name else _foreign(folder)


def write_folder(out: Output, files: Mapping[str, bytes], sections: Sequence[Section]) -> None:
    """Write a report's files into `out`, and delete those that only an earlier report had."""
    curves = {f"{c.name}, on {s.images}": [*_marks(c, s)] for s in sections for c in s.tests}
    record = {"format_version": FORMAT_VERSION, "curves": curves}
    with locked_in_passing(out.path / _LIST):
        out.check(lambda folder: loss(folder, sections))
        earlier = _earlier(out.path)[0]
        for name in files.keys() - earlier:
            Output(out.path / name, out.force).check(lambda _: "is not the report's own")
        # Listed before they are written, so that an interrupted report can be replaced too.
        write_json(out.path / _LIST, record | {"files": sorted({*earlier, *files})})
        for name, content in files.items():
            Output(out.path / name, force=True).write(content)
        for name in earlier - files.keys():
            (out.path / name).unlink(missing_ok=True)
        write_json(out.path / _LIST, record | {"files": sorted(files)})


def _marks(curve: Result, section: Section) -> Iterator[str]:
    """Yield digests by which a curve is known again: of its points, and of its file or runs."""
    yield _digest(curve_points(curve).encode(errors="backslashreplace"))
    for run in curve.runs:
        yield _digest(os.fsencode(f"{run.resolve()} {section.images.key}"))
    if not curve.runs and os.path.isfile(curve.origin):
        yield _digest(os.fsencode(os.path.realpath(curve.origin)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _foreign(folder: Path) -> str | None:
    """Tell a folder of somebody's files from a report, and from one that has only been begun."""
    if _earlier(folder)[0] or all(file.name.startswith(f".{_LIST}") for file in folder.iterdir()):
        return None
    return "is not a report"


def _earlier(folder: Path) -> tuple[set[str], dict[str, Any]]:
    """Return the files of the report in a folder, and the marks of each of its curves."""
    try:
        record = read_versioned(folder / _LIST, FORMAT_VERSION, "")
        files = set(filter(_OURS.fullmatch, record["files"]))
        if "curves" in record:
            return files, dict(record["curves"])
        # An earlier release wrote it, and left only the curves' points to know them by.
        points = [folder / name for name in files if re.fullmatch(r"figures/.*\.csv", name)]
        return files, {file.name: [_digest(file.read_bytes())] for file in points if file.exists()}
    except (DamagedRecord, OSError, KeyError, TypeError):
        return set(), {}
