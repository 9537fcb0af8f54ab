"""Decoded training images on disk, so that each is decoded once and not in every pass.

Each folder of images has one cache for each sample format, which all runs share. A `.pixels` file
holds the images end to end, as (channels, height, width), and no byte of it is written twice.
`index` says where each is. It is replaced whole, after the pixels are on the disk, so a kill loses
some seconds of work.
"""

import contextlib
import hashlib
import itertools
import os
import secrets
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import numpy as np
import PIL
import torch
from torch import Tensor

from compressai_runner.data.workers import prefetched, progress
from compressai_runner.media.images.reading import REDUCED, Header, read_image
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.console import say
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import atomic_writer, cache_folder, locked

FORMAT_VERSION = 1
UNUSED_DAYS = 30
SECONDS_BETWEEN_COMMITS = 20.0
_IMAGES_IN_A_JOB = 16
_MAX_DECODERS = 32


class CachedImage(NamedTuple):
    """An entry of the index: an image's file stamp, its place in the pixel file, and its size."""

    stamp: str
    start: int
    height: int
    width: int
    #: None in the index of an earlier release.
    losses: tuple[str, ...] | None = None


Entries = dict[str, CachedImage]
#: An image to decode: its name, and the start and number of its bytes.
Place = tuple[str, int, int]


def stamp(path: str | Path) -> str:
    """Return text that changes when the file does, or nothing if the file cannot be found.

    It includes the ctime, which unlike the mtime cannot be carried over by a copy.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class DecodedCache:
    """Keeps the decoded images of the folder `root` in one memory-mapped file."""

    def __init__(self, root: Path, samples: SampleFormat = RGB8) -> None:
        self.root, self.samples = root, samples
        # Another Pillow may decode a JPEG to other pixels.
        identity = ascii((FORMAT_VERSION, PIL.__version__, str(root.resolve())))
        identity += "" if samples == RGB8 else ascii(samples.keys())
        self.folder = (
            cache_folder() / "decoded" / hashlib.sha256(identity.encode()).hexdigest()[:24]
        )
        self.entries: dict[str, CachedImage] = {}
        self._index = self.folder / "index"
        self._file = self.folder
        self._pixels: Tensor | None = None

    def headers(self, stamps: Mapping[str, str]) -> dict[str, Header]:
        """Return the cached headers of the files that have not changed since they were decoded."""
        return {
            name: Header(entry.width, entry.height, entry.losses)
            for name, entry in self._read_index()[1].items()
            if stamps.get(name) == entry.stamp and entry.losses is not None
        }

    def open(self, stamps: Mapping[str, str], wanted: Mapping[str, Header], workers: int) -> None:
        """Decode the `wanted` images that are missing, and map the file. It may raise OSError."""
        with self._locked():
            self._file, entries = self._read_index()
            upgraded = _upgrade(entries, wanted)
            if upgraded or any(n not in entries or entries[n].stamp != stamps[n] for n in wanted):
                entries = self._without_stale(entries, stamps)
                missing = {name: header for name, header in wanted.items() if name not in entries}
                self._add(entries, missing, stamps, workers)
            self._index.touch()
            self._pixels = _mapped(self._file)
        self.entries = {name: entries[name] for name in wanted if name in entries}

    def read(self, name: str) -> Tensor:
        """Return a cached image as a read-only view of (channels, height, width)."""
        if self._pixels is None:
            self._pixels = _mapped(self._file)
        entry = self.entries[name]
        stored = self._pixels[entry.start : entry.start + self.bytes_of(entry)]
        return stored.view(self.samples.dtype).view(-1, entry.height, entry.width)

    def bytes_of(self, image: CachedImage | Header) -> int:
        """Return the room that an image takes."""
        return self.samples.dtype.itemsize * self.samples.channels * image.height * image.width

    def __getstate__(self) -> dict[str, Any]:
        """Leave the memory map out of a pickle, so that a spawned worker maps the file itself."""
        return vars(self) | {"_pixels": None}

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(locked(self.folder / "lock", wait=False))
            except BlockingIOError:
                say(f"Waiting for another process to decode {self.root}.")
                stack.enter_context(locked(self.folder / "lock", wait=True))
            yield

    def _read_index(self) -> tuple[Path, dict[str, CachedImage]]:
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
            if entry.stamp == (stamps.get(name) or stamp(self.root / name))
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
        sizes = {name: self.bytes_of(header) for name, header in new.items()}
        _remove_unused(self.folder.parent, but=self.folder)
        needed, free = sum(sizes.values()), shutil.disk_usage(self.folder).free
        if needed > free / 2:  # checkpoints may need the same disk
            raise OSError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        with self._file.open("ab") as file:
            starts = itertools.accumulate(sizes.values(), initial=file.tell())
            places = list(zip(sizes, starts, sizes.values(), strict=False))
            # Reserve the space as a hole that is never reused, since workers write on after a kill.
            file.truncate(file.tell() + needed)
            committed = time.monotonic()
            for name, start, height, width in self._decoded(places, workers):
                entries[name] = CachedImage(stamps[name], start, height, width, new[name].losses)
                if time.monotonic() - committed > SECONDS_BETWEEN_COMMITS:
                    self._commit(file, entries)
                    committed = time.monotonic()
            self._commit(file, entries)

    def _decoded(self, places: list[Place], workers: int) -> Iterator[tuple[str, int, int, int]]:
        jobs = [
            (places[n : n + _IMAGES_IN_A_JOB],) for n in range(0, len(places), _IMAGES_IN_A_JOB)
        ]
        workers = min(workers, _MAX_DECODERS, len(jobs[1:]))
        with (
            progress(None, "decoding", total=len(places)) as bar,
            contextlib.closing(prefetched(self._decode, jobs, workers)) as done,
        ):
            for (job,), written in zip(jobs, done, strict=True):
                bar.update(len(job))
                yield from written

    def _decode(self, places: list[Place]) -> list[tuple[str, int, int, int]]:
        written = []
        with self._file.open("r+b") as file:  # a full disk would kill a writer to a map
            for name, start, size in places:
                try:
                    pixels = read_image(self.root / name, samples=self.samples).pixels
                except InputError:
                    continue  # it is reported when training reads it
                if pixels.nbytes == size:  # otherwise the file has just changed
                    file.seek(start)
                    file.write(pixels.numpy().data)
                    written.append((name, start, pixels.shape[1], pixels.shape[2]))
        return written

    def _commit(self, file: IO[bytes], entries: Entries) -> None:
        os.fsync(file.fileno())
        content = self._file.name, [(name, *entry) for name, entry in entries.items()]
        with atomic_writer(self._index) as index:
            index.write(msgpack.packb(content, unicode_errors="surrogateescape"))


def _upgrade(entries: Entries, wanted: Mapping[str, Header]) -> bool:
    """Update an earlier release's entries, dropping the kinds of file that it read differently."""
    earlier = [name for name in wanted if name in entries and entries[name].losses is None]
    for name in earlier:
        if REDUCED in wanted[name].losses or name.lower().endswith((".tif", ".tiff")):
            del entries[name]
        else:
            entries[name] = entries[name]._replace(losses=wanted[name].losses)
    return bool(earlier)


def _mapped(file: Path) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(np.memmap(file, np.uint8, "r"))


def _remove_unused(home: Path, but: Path) -> None:
    for folder in home.glob("[0-9a-f]" * 24):
        used = max((file.stat().st_mtime for file in folder.iterdir()), default=time.time())
        if folder != but and time.time() - used > UNUSED_DAYS * 86400:
            shutil.rmtree(folder, ignore_errors=True)
