"""Writes the report's folder. A new report replaces an old one's files, and no others."""

import re
from collections.abc import Mapping
from pathlib import Path

from compressai_runner.support.errors import InputError
from compressai_runner.support.files import atomic_writer, read_versioned, write_json

FORMAT_VERSION = 1
_LIST = ".report.json"
_OURS = re.compile(r"index\.html|(figures|tables)/[a-z0-9-]+\.[a-z]+")


def earlier_files(out: Path) -> set[str]:
    """Return the files of an earlier report in `out`. Refuse a non-empty folder without one."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return set()
    refusal = f"{out} exists, and is not a report. Name a new or empty folder."
    try:
        listed = read_versioned(out / _LIST, FORMAT_VERSION, refusal)["files"]
        return set(filter(_OURS.fullmatch, listed))
    except (OSError, KeyError, TypeError):
        raise InputError(refusal) from None


def write_folder(out: Path, files: Mapping[str, bytes]) -> None:
    """Write a report's files into `out`, and delete those that only an earlier report had."""
    earlier = earlier_files(out)
    for name in files.keys() - earlier:
        if (out / name).exists():
            raise InputError(
                f"{out / name} is not the report's own. Move it, or use another folder."
            )
    # Listed before they are written, so that an interrupted report can be replaced too.
    write_json(out / _LIST, {"format_version": FORMAT_VERSION, "files": sorted({*earlier, *files})})
    for name, content in files.items():
        with atomic_writer(out / name) as file:
            file.write(content)
    for name in earlier - files.keys():
        (out / name).unlink(missing_ok=True)
    write_json(out / _LIST, {"format_version": FORMAT_VERSION, "files": sorted(files)})
