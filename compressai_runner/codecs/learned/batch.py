"""Pairs the inputs of `encode` or `decode` with the files to write, and works through them."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from compressai_runner.data.workers import progress
from compressai_runner.media.folders import Listing
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path
from compressai_runner.support.outputs import Output, WouldLose, planned


class Job(NamedTuple):
    source: Path
    target: Path


def plan(
    inputs: Sequence[Path],
    out: str,
    listing: Callable[[str], Listing],
    suffix: Callable[[Path], str],
) -> list[Job]:
    """Name the file to write for each input, and for each file that `listing` finds in a folder.

    `out` is that file if the input is one file, unless it is a folder or ends in a slash. In a
    folder, a file gets its input's name with the `suffix` for that input.
    """
    target = typed_path(out)
    if missing := [path for path in inputs if not os.path.exists(path)]:
        raise InputError(f"there is no file {missing[0]}. Check the path.")
    if len(inputs) == 1 and not (inputs[0].is_dir() or target.is_dir() or out.endswith("/")):
        return [Job(inputs[0], target)]
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file. For several files, name a folder to write to last.")
    jobs: dict[str, Job] = {}
    for path in inputs:
        alone = Listing(path.parent, [path.name])
        root, names, notes = listing(str(path)) if path.is_dir() else alone
        for note in notes:
            warn(note)
        for name in names:
            job = Job(root / name, (target / name).with_suffix(suffix(root / name)))
            other = jobs.setdefault(str(job.target).casefold(), job)  # as some file systems do
            if other.source != job.source:
                raise InputError(
                    f"{other.source} and {job.source} would both become {job.target}. Rename one, "
                    "or give them in two commands."
                )
    return list(jobs.values())


def run(
    jobs: Sequence[Job], work: Callable[[Path, Output], str], bundle: Path, force: bool
) -> None:
    """Do each job, and print what `work` says of it. One bad file does not hold up the others."""
    sources = [job.source for job in jobs]
    outputs = planned([job.target for job in jobs], force, [bundle, *sources])
    # Only coding a file shows whether it is the one that is there. Those come first, so that a
    # refusal comes before anything new is written.
    pairs = sorted(zip(sources, outputs, strict=True), key=lambda pair: not pair[1].is_at_stake)
    failed = 0
    # In a log, the lines show the progress, and each would be followed by a bar.
    is_quiet = len(jobs) == 1 or not sys.stderr.isatty()
    for source, out in progress(pairs, unit=" files", disable=is_quiet):
        try:
            say(f"{out.path}: {work(source, out)}")
        except InputError as error:
            if len(jobs) == 1 or isinstance(error, WouldLose):
                raise
            failed += 1
            warn(str(error))
    if failed:
        raise InputError(
            f"{failed:,} of {len(jobs):,} files were not written, for the reasons above."
        )
