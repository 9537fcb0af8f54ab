"""Reads the frames of video files as 8-bit RGB, which the decoded cache holds like images."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter
from torch import Tensor

from compressai_runner.config.schema import LoaderConfig, crop_sides
from compressai_runner.data.cache import DecodedCache, stamp
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.sources import check_size
from compressai_runner.data.workers import prefetched, progress, workers_for
from compressai_runner.media.clips.containers import CodedClip
from compressai_runner.media.clips.medium import CLIPS
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.folders import is_raw_clip
from compressai_runner.media.images.reading import Header
from compressai_runner.media.item import Picture
from compressai_runner.media.medium import tally
from compressai_runner.support.digests import short_digest
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.extras import installed_version


class FrameCache(DecodedCache):
    """Caches the frames of `clips`, under names such as `a.mp4/12`."""

    # Each job starts with a seek, which decodes from the key frame before it.
    images_in_a_job = 128

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.clips: dict[str, Clip] = {}

    def file_of(self, name: str) -> Path:
        return (self.root / name).parent

    def reader(self) -> Callable[[str], Tensor]:
        """Return a function that decodes a frame, and seeks only if that is not the next one."""
        following, frames = "", iter(list[Tensor]())

        def read(name: str) -> Tensor:
            nonlocal following, frames
            file, _, number = name.rpartition("/")
            if name != following:
                frames = CLIPS.pixels(self.clips[file], int(number))
            following = ""  # in case this frame fails
            pixels = next(frames)
            following = f"{file}/{int(number) + 1}"
            return pixels

        return read

    def opened(self, name: str) -> Clip:
        """Return a file's clip. The file is read through only the first time."""
        path = self.root / name
        kind = TypeAdapter[Clip](Clip if is_raw_clip(name) else CodedClip)
        key = ascii((name, stamp(path), installed_version("av")))
        known = self.folder / f"{short_digest(key, 24)}.clip"
        with contextlib.suppress(OSError, ValueError):
            return replace(kind.validate_json(known.read_bytes()), path=path)
        clip = CLIPS.open(path, name)
        with contextlib.suppress(OSError, ValueError):
            self.folder.mkdir(parents=True, exist_ok=True)
            known.write_bytes(kind.dump_json(clip))
        return clip


class VideoFiles(FileSource):
    """Reads the video files `names` under `root`. Its `headers` are those of their frames."""

    noun = "clips"
    cache: FrameCache

    def __init__(self, root: Path, names: list[str], notes: Sequence[str]) -> None:
        super().__init__(root, names, str(root), notes=notes)
        self.cache = FrameCache(root)

    def keep_croppable(self, config: LoaderConfig) -> list[InputError]:
        workers, reasons = min(workers_for(config.workers), len(self.names) - 1), []
        jobs = ((name, crop_sides(config.crop or 0)) for name in self.names)
        opened = prefetched(self._croppable, jobs, workers, interruptible=True)
        for clip in progress(opened, "reading", total=len(self), unit=" clips"):
            if isinstance(clip, InputError):
                reasons.append(clip)
            else:
                self.cache.clips[clip.name] = clip
        self.names = list(self.cache.clips)
        self.notes += tally((clip.conversions for clip in self.cache.clips.values()), self.noun)
        return reasons

    def _croppable(self, name: str, crop: tuple[int, int]) -> Clip | InputError:
        try:
            clip = self.cache.opened(name)
            check_size(self.path(name), clip.width, clip.height, crop)
        except InputError as error:
            return error.with_traceback(None)
        return clip

    def frame_names(self) -> list[list[str]]:
        """Return the names of each usable clip's frames."""
        clips = self.cache.clips.values()
        return [[f"{clip.name}/{n}" for n in range(clip.length)] for clip in clips]

    def use(self, frames: Sequence[str]) -> None:
        """Keep only these frames, and their files."""
        files = {name: name.rpartition("/")[0] for name in frames}
        self.names = list(dict.fromkeys(files.values()))
        stamps = {file: stamp(self.path(file)) for file in self.names}
        sizes = {file: Header(clip.width, clip.height) for file, clip in self.cache.clips.items()}
        self._stamps = stamps | {name: stamps[file] for name, file in files.items()}
        self.headers = {name: sizes[file] for name, file in files.items()}

    def read_all(self, names: Sequence[str]) -> Iterator[Picture]:
        decode = self.cache.reader()
        for name in names:
            try:
                pixels = self.cache.read(name) if name in self.cache.entries else decode(name)
            except InputError as error:  # it was whole at the start
                cause = str(error).partition(". ")[0]
                raise RunError(f"{cause}. Put it back as it was, and resume the run.") from None
            yield Picture(name, pixels)
