"""Reads a folder's images by index, from their files or from the decoded cache."""

import contextlib
import hashlib
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from compressai_runner.config.schema import LoaderConfig, crop_sides
from compressai_runner.data.cache import DecodedCache, size_in, stamp
from compressai_runner.data.sources import Source, check_size
from compressai_runner.data.workers import progress
from compressai_runner.media.images.medium import images_of
from compressai_runner.media.images.reading import Header, read_header, read_image
from compressai_runner.media.item import Picture
from compressai_runner.media.medium import tally
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.files import CACHE_VARIABLE

#: Training goes on without this share of its files, if they become unreadable in mid-run.
TOLERATED_LOSS = 0.02
_FILES_TO_SURVEY = 500
#: A larger set than this is not read whole to tell its content, but in pieces from each file.
_BYTES_TO_READ, _PIECES, _LEAST_PIECE = 2**28, 3, 1024


class FileSource(Source):
    """Reads the image files `names` under the folder `root`."""

    noun = "images"

    def __init__(
        self,
        root: Path,
        names: list[str],
        description: str,
        *,
        notes: Iterable[str] = (),
        samples: SampleFormat = RGB8,
    ) -> None:
        self.root, self.samples, self.medium = root, samples, images_of(samples)
        self.names = names
        self.description = description
        self.notes: list[str] = list(notes)
        #: Training images that are in it are not decoded again.
        self.cache = DecodedCache(root, samples)
        #: The header of each usable training image, which `keep_croppable` fills in.
        self.headers: dict[str, Header] = {}
        self._stamps: dict[str, str] = {}
        self._tolerated: set[str] = set()

    def __len__(self) -> int:
        return len(self.names)

    def pictures(self, index: int, seed: int = 0) -> list[Picture]:
        return [self.read(index)]

    def read(self, index: int) -> Picture:
        """Read an image. Raise InputError if it is bad, or RunError if training has lost many."""
        return self._read(self.names[index])

    def read_all(self, names: Sequence[str]) -> Iterator[Picture]:
        """Read these images one at a time, as `read` does."""
        return map(self._read, names)

    def _read(self, name: str) -> Picture:
        try:
            return self._picture(name)
        except InputError as error:
            if name in self.headers and name not in self._tolerated and self._is_lost(name):
                self._check_losses(error)
                self._tolerated.add(name)
            raise

    def _picture(self, name: str) -> Picture:
        if name in self.cache.entries:
            return Picture(name, self.cache.read(name))
        return read_image(self.root / name, name, self.samples)

    def _is_lost(self, name: str) -> bool:
        """Return whether a file that passed its check at the start would no longer do so."""
        try:
            if name in self.cache.entries or stamp(self.path(name)) != self._stamps[name]:
                self._picture(name)
            else:
                read_header(self.path(name), self.samples)
        except InputError:
            return True
        return False

    def _check_losses(self, example: InputError) -> None:
        """Raise RunError if too many files are lost. In a large set, a sample of them tells."""
        surveyed = random.Random(0).sample(self.names, min(len(self), _FILES_TO_SURVEY))
        if (share := sum(map(self._is_lost, surveyed)) / len(surveyed)) > TOLERATED_LOSS:
            about = "about " if len(surveyed) < len(self) else ""
            count = f"{about}{round(share * len(self)):,}"
            raise RunError(
                f"{count} of the {len(self):,} training images in {self.root} can no longer be "
                f"read ({example}). Put them back, and resume the run."
            ) from None

    def fingerprint(self) -> str:
        """Return the number of files, with a digest of their names and sizes."""
        content = hashlib.sha256()
        for name in self.names:
            content.update(ascii((name, self.file_size(name))).encode())
        return f"{len(self)} {self.noun}, digest {content.hexdigest()[:12]}"

    def content(self, known: Mapping[str, str]) -> dict[str, str]:
        """Return digests of the files' `stamps` and `content`, or `known` if its stamps hold."""
        stamps = hashlib.sha256()
        for name in self.names:
            stamps.update(ascii((name, self._stamps.get(name) or stamp(self.path(name)))).encode())
        if known.get("stamps") == stamps.hexdigest():
            return {key: known[key] for key in ("stamps", "content")}
        content, sizes = hashlib.sha256(), list(map(self.file_size, self.names))
        share = min(1, _BYTES_TO_READ / max(1, sum(sizes)))
        for name, size in zip(progress(self.names, "reading files"), sizes, strict=True):
            part = size // _PIECES + 1
            piece = min(part, max(_LEAST_PIECE, int(part * share)))
            with contextlib.suppress(OSError), open(self.path(name), "rb", buffering=0) as file:
                for number in range(_PIECES):  # the middle of each part, since borders are flat
                    file.seek(number * part + (part - piece) // 2)
                    content.update(file.read(piece))
        return {"stamps": stamps.hexdigest(), "content": content.hexdigest()}

    def path(self, name: str) -> str:
        """Return a file's path as text, since making a Path takes longer than the system call."""
        return os.path.join(self.root, name)

    def file_size(self, name: str) -> int:
        known = self._stamps.get(name)
        return size_in(known) if known else os.path.getsize(self.path(name))

    def keep_croppable(self, config: LoaderConfig) -> list[InputError]:
        """Drop the files that are unreadable or smaller than the crop, and say why for each."""
        self._stamps = {name: stamp(self.path(name)) for name in self.names}
        known = self.cache.headers(self._stamps) if config.cache is not False else {}
        reasons, crop = [], crop_sides(config.crop or 0)
        for name in progress(self.names, "reading headers"):
            try:
                header = known.get(name) or read_header(self.path(name), self.samples)
                check_size(self.path(name), header.width, header.height, crop)
            except InputError as error:
                reasons.append(error.with_traceback(None))
            else:
                self.headers[name] = header
        self.names = list(self.headers)
        self.notes += tally((header.losses for header in self.headers.values()), "images")
        return reasons

    def fill_cache(self, workers: int) -> None:
        """Decode the usable images into the cache, or warn if the cache cannot be written."""
        try:
            self.cache.open(self._stamps, self.headers, workers)
        except OSError as error:
            cause = error.strerror or str(error).strip().rpartition("\n")[2]
            warn(
                f"no cache of decoded images in {self.cache.folder.parent}, so reading is slower: "
                f"{cause}. Set {CACHE_VARIABLE} to a folder on a larger local disk"
            )
            return
        if (unread := len(self.headers) - len(self.cache.entries)) > 1:
            total = f"{unread:,} of the {len(self.headers):,} training images in {self.root}"
            warn(f"{total} cannot be used. Each is named, with its cause, when training skips it")
