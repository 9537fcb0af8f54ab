"""Decoded training images on disk, so that each is decoded once and not in every pass.

Each folder of images has one cache for each sample format, which all runs share. A `.pixels` file
holds the images end to end, as (channels, height, width), and no place in it is used twice.
`index` says where each is, with a checksum. It is replaced whole, after the pixels are on the disk,
so a kill loses some seconds of work. An image is checked when it is first read, so that a large
cache does not slow down the start.
"""

import contextlib
import hashlib
import os
import secrets
import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np
import PIL
import torch
from torch import Tensor

from compressai_runner.data.workers import prefetched, progress
from compressai_runner.media.images.reading import Header, read_image
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.console import say, warn
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import atomic_writer, cache_folder, locked

#: It is part of a folder's name, so a cache of another version is never read.
FORMAT_VERSION = 2
UNUSED_DAYS = 30
SECONDS_BETWEEN_COMMITS = 20.0
_MAX_DECODERS = 32


class CachedImage(NamedTuple):
    """An entry of the index: an image's file stamp, its place in the pixel file, and its size."""

    stamp: str
    start: int
    height: int
    width: int
    losses: tuple[str, ...]
    checksum: int = 0


Entries = dict[str, CachedImage]


def stamp(path: str | Path) -> str:
    """Return text that changes when the file does, or nothing if the file cannot be found.

    It includes the ctime, which unlike the mtime cannot be carried over by a copy.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def size_in(stamp: str) -> int:
    """Return the size in bytes of the file that has this stamp."""
    return int(stamp.partition(" ")[0])


class DecodedCache:
    """Keeps the decoded images of the folder `root` in one memory-mapped file."""

    images_in_a_job = 16

    def __init__(self, root: Path, samples: SampleFormat = RGB8) -> None:
        self.root, self.samples = root, samples
        # Another Pillow may decode a JPEG to other pixels.
        identity = ascii((FORMAT_VERSION, PIL.__version__, str(root.resolve()), samples.keys()))
        name = hashlib.sha256(identity.encode()).hexdigest()[:24]
        self.folder = cache_folder() / "decoded" / name
        self.entries: Entries = {}
        self._index = self.folder / "index"
        self._file = self.folder
        self._pixels: Tensor | None = None
        #: The images that have passed their check since the pixel file had this stamp.
        self._checked: set[str] = set()
        self._checked_at = ""
        self._has_warned = False

    def headers(self, stamps: Mapping[str, str]) -> dict[str, Header]:
        """Return the cached headers of the files that have not changed since they were decoded."""
        return {
            name: Header(entry.width, entry.height, entry.losses)
            for name, entry in self._read_index()[1].items()
            if stamps.get(name) == entry.stamp
        }

    def open(self, stamps: Mapping[str, str], wanted: Mapping[str, Header], workers: int) -> None:
        """Decode the `wanted` images that are missing, and map the file. It may raise OSError."""
        with self._locked():
            self._file, entries = self._read_index()
            if any(n not in entries or entries[n].stamp != stamps[n] for n in wanted):
                entries = self._without_stale(entries, stamps)
                missing = {name: header for name, header in wanted.items() if name not in entries}
                self._add(entries, missing, stamps, workers)
            self._index.touch()
            self._pixels = _mapped(self._file)
        self.entries = {name: entries[name] for name in wanted if name in entries}

    def read(self, name: str) -> Tensor:
        """Return a cached image as a read-only view of (channels, height, width).

        A damaged one is decoded again, which raises InputError if its file is gone or has changed.
        """
        if self._pixels is None:
            self._pixels = _mapped(self._file)
        entry = self.entries[name]
        end = entry.start + self.bytes_of(entry)
        stored = self._pixels[entry.start : end]
        if (now := stamp(self._file)) != self._checked_at:
            self._checked, self._checked_at = set(), now
        if name not in self._checked:
            is_cut = bool(now) and size_in(now) < end  # to read beyond the end would crash
            if is_cut or _checksum(stored) != entry.checksum:
                return self._mended(name)
            self._checked.add(name)
        return stored.view(self.samples.dtype).view(-1, entry.height, entry.width)

    def file_of(self, name: str) -> Path:
        return self.root / name

    def reader(self) -> Callable[[str], Tensor]:
        """Return a function that decodes images by name, or raises InputError."""
        return lambda name: read_image(self.root / name, samples=self.samples).pixels

    def bytes_of(self, image: CachedImage | Header) -> int:
        """Return the room that an image takes."""
        return self.samples.dtype.itemsize * self.samples.channels * image.height * image.width

    def __getstate__(self) -> dict[str, Any]:
        """Leave the memory map out of a pickle, so that a spawned worker maps the file itself."""
        return vars(self) | {"_pixels": None}

    def _mended(self, name: str) -> Tensor:
        """Decode a damaged image again and write it back. The same bytes need no lock."""
        if not self._has_warned:
            self._has_warned = True
            warn(f"the cache of {self.root} is damaged, so its images are decoded again as needed")
        entry, path, pixels = self.entries[name], self.file_of(name), self.reader()(name)
        if pixels.shape[1:] != (entry.height, entry.width) or _checksum(pixels) != entry.checksum:
            raise InputError(f"{path} has changed, and its copy in the cache is damaged")
        with contextlib.suppress(OSError), self._file.open("r+b") as file:
            file.seek(entry.start)
            file.write(pixels.numpy().data)
        return pixels

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder / "lock", wait=False))
            except BlockingIOError:
                say(f"Waiting for another process to decode {self.root}.")
                stack.enter_context(locked(self.folder / "lock", wait=True))
            yield

    def _read_index(self) -> tuple[Path, Entries]:
        """Return the pixel file and its entries. A damaged cache counts as empty."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            packed = self._index.read_bytes()
            file, rows = msgpack.unpackb(packed, use_list=False, unicode_errors="surrogateescape")
            entries = {name: CachedImage(*fields) for name, *fields in rows}
            end = max(entry.start + self.bytes_of(entry) for entry in entries.values())
            if end <= (self.folder / file).stat().st_size:
                return self.folder / file, entries
        return self.folder, {}

    def _without_stale(self, entries: Entries, stamps: Mapping[str, str]) -> Entries:
        """Drop the entries of changed files, and start a new pixel file if most of it is stale.

        Entries of unchanged files that this run does not use are kept, since other runs may.
        """
        fresh = {
            name: entry
            for name, entry in entries.items()
            if entry.stamp == (stamps.get(name) or stamp(self.file_of(name)))
        }
        live = sum(map(self.bytes_of, fresh.values()))
        if fresh and self._file.stat().st_blocks * 512 <= 2 * live + 2**20:
            return fresh
        for file in self.folder.glob("*.pixels"):
            file.unlink()  # runs that have it mapped keep it
        self._file = self.folder / f"{secrets.token_hex(8)}.pixels"
        return {}

    def _add(
        self, entries: Entries, new: Mapping[str, Header], stamps: Mapping[str, str], workers: int
    ) -> None:
        _remove_unused(self.folder.parent, but=self.folder)
        needed, free = sum(map(self.bytes_of, new.values())), shutil.disk_usage(self.folder).free
        if needed > free / 2:  # checkpoints may need the same disk
            raise OSError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        with self._file.open("ab") as file:
            jobs: list[Entries] = []
            end = file.tell()
            for number, (name, (width, height, losses)) in enumerate(new.items()):
                if number % self.images_in_a_job == 0:
                    jobs.append({})
                jobs[-1][name] = CachedImage(stamps[name], end, height, width, losses)
                end += self.bytes_of(new[name])
            # Reserve the space as a hole that is never reused, since workers write on after a kill.
            file.truncate(end)
            done = prefetched(self._decode, zip(jobs), min(workers, _MAX_DECODERS, len(jobs[1:])))
            committed = time.monotonic()
            with progress(None, "decoding", total=len(new)) as bar, contextlib.closing(done):
                for job, written in zip(jobs, done, strict=True):
                    bar.update(len(job))
                    entries.update(written)
                    if time.monotonic() - committed > SECONDS_BETWEEN_COMMITS:
                        self._commit(file, entries)
                        committed = time.monotonic()
            self._commit(file, entries)

    def _decode(self, planned: Entries) -> Entries:
        """Write images to their places, and return their entries with checksum and upright size."""
        written, read = {}, self.reader()
        with self._file.open("r+b") as file:  # a full disk would kill a writer to a map
            for name, entry in planned.items():
                try:
                    pixels = read(name)
                except InputError:
                    continue  # it is reported when training reads it
                if pixels.nbytes == self.bytes_of(entry):  # otherwise the file has just changed
                    file.seek(entry.start)
                    file.write(pixels.numpy().data)
                    (_, height, width), checksum = pixels.shape, _checksum(pixels)
                    written[name] = entry._replace(height=height, width=width, checksum=checksum)
        return written

    def _commit(self, file: IO[bytes], entries: Entries) -> None:
        os.fsync(file.fileno())
        content = self._file.name, [(name, *entry) for name, entry in entries.items()]
        with atomic_writer(self._index) as index:
            index.write(msgpack.packb(content, unicode_errors="surrogateescape"))


def _checksum(pixels: Tensor) -> int:
    """Sum an image's bytes as 64-bit words, which shows zeros and flipped bits.

    It is several times as fast as a CRC, and each process pays it for each image.
    """
    content = pixels.numpy().reshape(-1).view(np.uint8)
    words = len(content) // 8 * 8
    rest = int.from_bytes(content[words:].tobytes(), "little")
    return (int(content[:words].view("<u8").sum()) + rest) % 2**64


def _mapped(file: Path) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.memmap(file, np.uint8, "r"))


def _remove_unused(home: Path, but: Path) -> None:
    for folder in home.glob("[0-9a-f]" * 24):
        used = max((file.stat().st_mtime for file in folder.iterdir()), default=time.time())
        if folder != but and time.time() - used > UNUSED_DAYS * 86400:
            shutil.rmtree(folder, ignore_errors=True)
