"""Finds clips among numbered images, and reads a folder of them as one RGB clip."""

import hashlib
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from compressai_runner.media.clips.formats import ClipFormat, rate_in_name
from compressai_runner.media.clips.reading import Clip, Planes
from compressai_runner.media.folders import SUFFIXES, Listing, list_files, list_images
from compressai_runner.media.images.medium import for_scoring
from compressai_runner.media.images.reading import read_image
from compressai_runner.support.errors import InputError, blaming

_NUMBERED = re.compile(r"(.*?)(\d+)([^/\d]*\.\w+)", re.DOTALL)


@dataclass(frozen=True)
class FolderClip(Clip):
    """A clip whose frames are the images in the folder `path`. Its planes are R, G and B."""

    #: Each frame's file name and digest.
    files: tuple[tuple[str, str], ...]

    def frames(self, start: int = 0, stop: int | None = None) -> Iterator[Planes]:
        for name, digest in self.files[: self.length][start:stop]:
            if (frame := read_image(self.path / name)).digest != digest:
                raise InputError(f"{self.path / name} has changed. Run the command again.")
            yield tuple(frame.pixels)


def numbered_clips(names: Sequence[str]) -> list[list[str]]:
    """Return the clips among file names: those that differ only in their last number, in order."""
    clips = defaultdict(list)
    for name in names:
        if found := _NUMBERED.fullmatch(name):
            clips[found[1], found[3].lower()].append((int(found[2]), name))
    return [part for clip in clips.values() for part in _between_gaps(sorted(clip))]


def list_frame_folders(path: str, split: str | None = None) -> Listing:
    """List the folders that hold the images at `path`, each of which is to be a clip."""
    root, names, notes = list_images(path, "infer", split)
    counts = Counter(os.path.dirname(name) for name in names)
    for folder, count in counts.items():
        if count != len(_images_in(root / folder)):
            raise InputError(
                f"{path} names only some of the images in {root / folder}, and a clip is a whole "
                "folder. Name that, and set `frames` to take its first ones."
            )
    if "" not in counts:
        return Listing(root, list(counts), notes)
    root = Path(os.path.abspath(root))
    return Listing(root.parent, [os.path.join(root.name, n).rstrip("/") for n in counts], notes)


def open_frame_folder(path: Path, name: str) -> FolderClip:
    """Check and describe a folder of frames. It reads them all, to find faults before the work."""
    images = _images_in(path)
    ordered = max(numbered_clips(images), key=len, default=[])
    if len(ordered) < max(2, len(images)):
        odd = min({*images} - {*ordered}, default="")
        cause = f", since {odd} is out of sequence" if odd else ""
        raise InputError(
            f"{path} is not one clip{cause}. Give each clip a folder of images that are numbered "
            "without gaps, such as im1.png and im2.png."
        )
    files, size, changes = [], None, dict[str, None]()
    for file in ordered:
        with for_scoring():
            frame = read_image(path / file)
        if (frame.width, frame.height) != (size := size or (frame.width, frame.height)):
            raise InputError(f"{path} is no clip: {ordered[0]} and {file} differ in size.")
        files.append((file, frame.digest))
        changes |= dict.fromkeys(frame.conversions)
    with blaming(path):
        rate = rate_in_name(path.name)
        form = ClipFormat(frame.width, frame.height, "444", 10, rate, is_from_rgb=True)
    digest = hashlib.sha256(repr((str(rate), [each for _, each in files])).encode()).hexdigest()
    return FolderClip(path, name, form, len(files), digest[:16], (*changes,), (0, 0), (*files,))


def _images_in(folder: Path) -> list[str]:
    return [name for name in list_files(folder, SUFFIXES).names if "/" not in name]


def _between_gaps(clip: list[tuple[int, str]]) -> list[list[str]]:
    """Split a clip wherever its frame number rises by at least twice the smallest rise.

    Numbers need not rise by 1: they may rise by 5, or by 33 and 34 milliseconds.
    """
    rises = [after - before for (before, _), (after, _) in itertools.pairwise(clip)]
    gap = 2 * min(filter(None, rises), default=1)
    parts = [[clip[0][1]]]
    for rise, (_, name) in zip(rises, clip[1:], strict=True):
        if rise >= gap:
            parts.append([])
        parts[-1].append(name)
    return parts
