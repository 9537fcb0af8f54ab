"""Downloads a standard set, or takes it from files fetched by hand, and checks and unpacks it."""

import logging
import os
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import pooch
import requests
from tqdm import tqdm

from compressai_runner.curves.result.sets import Download, downloads
from compressai_runner.media import fetched_sets
from compressai_runner.media.folders import SUFFIXES
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError, RunError, naming
from compressai_runner.support.files import atomic_writer, json_file, locked, typed_path
from compressai_runner.support.secrets import redact

FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 20 * 10**9


def fetch(name: str, source: str | None = None) -> Path:
    """Download, check and unpack a standard set unless it is there, and return its folder.

    `source` replaces the set's usual address. It is an archive or a folder, local or on a server.
    """
    entry, home = downloads()[name], fetched_sets.home()
    target, work = home / name, home / f".{name}.partial"
    with naming(target), locked(home / f".{name}.lock", wait=True):
        if fetched_sets.is_fetched(name):
            return target
        if target.exists():
            raise InputError(
                f"{target} exists, but was not made by this command. Move it away, "
                f"or choose another place with {fetched_sets.HOME_VARIABLE}."
            )
        source = source or entry.address
        remote = source.lower().startswith(("http://", "https://"))
        # Whole downloads stay in `work` after a failure, so that the next try goes on from them.
        files = _download(name, source, work) if remote else _given(entry, source)
        images = work / "images"
        shutil.rmtree(images, ignore_errors=True)
        images.mkdir(parents=True)
        try:
            _collect(entry, files, images, checked=remote)
        except InputError:
            shutil.rmtree(work)
            raise
        record = {"format_version": FORMAT_VERSION, "source": redact(source)}
        with atomic_writer(images / fetched_sets.RECORD, name=target) as file:
            file.write(json_file(record))
        images.rename(target)
        shutil.rmtree(work)
    return target


def _archive_name(entry: Download) -> str | None:
    return next((name for name in entry.files if name.endswith(".zip")), None)


def _download(name: str, source: str, folder: Path) -> list[Path]:
    entry = downloads()[name]
    addresses = {file: f"{source.rstrip('/')}/{file}" for file in entry.files}
    sums = entry.files | entry.other_archives
    if (plain := source.lower().partition("?")[0]).endswith(".zip"):
        own_name = plain.rpartition("/")[2]
        archive = own_name if own_name in entry.other_archives else _archive_name(entry)
        addresses = {archive or f"{name}.zip": source}
    say(f"Downloading {name} from {source}")
    pooch.get_logger().setLevel(logging.WARNING)  # it would print an address with its login
    one = len(addresses) == 1
    downloader = pooch.HTTPDownloader(one and sys.stderr.isatty(), chunk_size=2**16)
    cure = f"Try again, or get it by hand and run: compressai-runner data {name} --from PATH"
    for file, address in tqdm(addresses.items(), unit=" files", disable=one or None):
        try:
            pooch.retrieve(address, sums.get(file), file, folder, downloader=downloader)
        except requests.RequestException as error:
            answer = error.response
            cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
            raise RunError(f"cannot download {address} ({cause}). {cure}") from None
        except ValueError:
            raise RunError(f"{address} has the wrong checksum, and was not kept. {cure}") from None
    return [folder / file for file in addresses]


def _given(entry: Download, source: str) -> list[Path]:
    path = typed_path(source)
    if os.path.exists(path) and not os.access(path, os.R_OK):
        raise InputError(f"cannot read {path}. Check its permissions.")
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"there is no file or folder {path}. Check the path.")
    present = {file.name.lower(): file for file in path.iterdir()}
    if missing := [name for name in entry.files if name.lower() not in present]:
        if others := [present[name] for name in entry.other_archives if name in present]:
            return others[:1]
        raise InputError(f"{path} lacks {missing[0]}. Get it from {entry.address}/{missing[0]}")
    return [present[name.lower()] for name in entry.files]


def _collect(entry: Download, files: list[Path], images: Path, checked: bool) -> None:
    if archive := _archive_name(entry):
        if not checked:
            _check_sum(files[0], entry.files[archive], str(files[0]), entry.other_archives.values())
        _unpack(files[0], entry, images)
        return
    if len(files) == 1:  # loose images, which somebody has zipped
        (unpacked := images.with_name("unpacked")).mkdir(exist_ok=True)
        _unpack(files[0], entry, unpacked)
        present = {file.name.lower(): file for file in unpacked.iterdir()}
        if missing := [name for name in entry.files if name not in present]:
            raise InputError(f"{files[0]} lacks {missing[0]}. Is it the right archive?")
        files = [present[name] for name in entry.files]
    for file, (name, checksum) in zip(files, entry.files.items(), strict=True):
        _check_sum(file, checksum, file.name)
        shutil.copyfile(file, images / name)


def _check_sum(file: Path, expected: str | None, name: str, others: Iterable[str] = ()) -> None:
    if expected and (found := pooch.file_hash(str(file))) not in (expected, *others):
        raise InputError(
            f"{name} has the SHA-256 {found}, not {expected}. "
            "It is cut short, or another file: download it again."
        )


def _unpack(file: Path, entry: Download, images: Path) -> None:
    """Extract the images as plain files under their base names, so none can leave `images`."""
    try:
        with zipfile.ZipFile(file) as archive:
            wanted = [(item, name) for item in archive.infolist() if (name := _name(item, entry))]
            _check_listing(file, entry, wanted)
            for item, name in tqdm(wanted, "unpacking", unit=" files", leave=False, disable=None):
                with archive.open(item) as packed, (images / name).open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{file.name} cannot be unzipped ({error}). Download it again.") from None


def _name(item: zipfile.ZipInfo, entry: Download) -> str | None:
    path = PurePosixPath(item.filename.replace("\\", "/"))
    is_image = path.suffix.lower() in SUFFIXES and path.name[0] != "." and not item.is_dir()
    in_place = entry.folder is None or path.parent.name.lower() == entry.folder.lower()
    return path.name if is_image and in_place and "__MACOSX" not in path.parts else None


def _check_listing(file: Path, entry: Download, wanted: list[tuple[zipfile.ZipInfo, str]]) -> None:
    if not wanted or len(wanted) != (entry.count or len(wanted)):
        expected = f", not {entry.count} in {entry.folder}" if entry.count else ""
        problem = f"holds {len(wanted)} images{expected}"
    elif len({name.lower() for _, name in wanted}) < len(wanted):
        problem = "holds two images of one name"
    elif sum(item.file_size for item, _ in wanted) > MAX_UNPACKED_BYTES:
        problem = f"would unpack to over {MAX_UNPACKED_BYTES // 10**9} GB"
    else:
        return
    raise InputError(f"{file.name} {problem}. Is it the right archive?")
