"""Reads a text file that lists images, clips or folders of them, one on each line."""

import os
from pathlib import Path

from compressai_runner.support.errors import InputError
from compressai_runner.support.files import decoded_text

LIST_SUFFIXES = {".txt", ".list", ".lst"}
MAX_BYTES = 2**30


def listed_paths(file: Path, base: Path | None = None) -> list[str]:
    """Return the absolute path on each line, in order. Raise InputError if one is not there.

    Relative paths start from `base`. By default that is the list's folder or, if the first of them
    is only there, the working directory.
    """
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is too large for a list of files, which has up to 1 GiB.")
    lines = enumerate(decoded_text(file.read_bytes(), file).splitlines(), 1)
    entries = {n: _path_in(line) for n, line in lines if line.strip()[:1] not in ("", "#")}
    if not entries:
        raise InputError(f"{file} lists nothing. Write the path of one image on each line.")
    first = next((entry for entry in entries.values() if not os.path.isabs(entry)), "")
    bases = [base] if base else [file.parent, Path()]
    start = os.path.realpath(next((b for b in bases if os.path.lexists(b / first)), bases[0]))
    paths = {n: os.path.normpath(os.path.join(start, entry)) for n, entry in entries.items()}
    for line, path in paths.items():
        if not os.path.lexists(path):
            raise InputError(
                f"{file}, line {line}: there is no {path!r:.200}. Each line must be one path and "
                f"nothing else, either absolute or from {start}."
            )
    return list(paths.values())


def _path_in(line: str) -> str:
    """Return a line's path, without the quotes and the backslashes that Windows gives it."""
    return os.path.expanduser(line.strip().strip('"').replace("\\", "/"))
