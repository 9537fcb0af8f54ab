"""Builds a loader of images or video from its settings."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from compressai_runner.config.components import DATASETS
from compressai_runner.config.schema import LoaderConfig, complete_loader, loader_kind
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.frames import FrameSource, Runs
from compressai_runner.data.held_out import ClipSet, HeldOut
from compressai_runner.data.patches import patches_at
from compressai_runner.data.sources import DatasetSource, iterate, pictures_in
from compressai_runner.data.streams.cached_stream import CachedStream
from compressai_runner.data.streams.stream import SequentialStream, ShuffledStream, Stream
from compressai_runner.data.video_files import VideoFiles
from compressai_runner.data.workers import workers_for
from compressai_runner.media.clips.numbered import numbered_clips
from compressai_runner.media.folders import (
    SAMPLES,
    holds_clips,
    is_clip,
    list_frames_or_clips,
    list_images,
)
from compressai_runner.media.images.refusals import OtherSamples
from compressai_runner.media.item import Item
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError, blaming

_NAMED_SKIPS = 10


def build_loader(
    name: str, spec: Mapping[str, Any], samples: SampleFormat = RGB8
) -> Stream | HeldOut:
    """Build the loader that `spec` describes. Its name says if it trains, validates or infers."""
    kind, config = loader_kind(name), complete_loader(name, spec)
    key = f"loaders.{name}.{'path' if config.path else 'dataset'}"
    dataset = None if config.path else DATASETS.build(config.dataset, key)
    with blaming(key=key):
        if config.path and samples == RGB8:
            dataset = patches_at(config.path, kind, config.split)
        if dataset is not None or not (path := config.path):
            return _of_dataset(dataset, config, kind, samples)
        if kind == "infer" and (config.frames or holds_clips(path, config.split)):
            return ClipSet(path, config)
        if config.frames:
            return _of_frames(path, config.frames, config, kind)
        return _of_images(path, config, kind, samples)


def items_in(
    batches: Iterable[Any], first: int = 0, samples: SampleFormat = RGB8
) -> Iterator[Item]:
    """Yield the images or clips of inference batches. Unnamed ones get the batch's number."""
    for number, batch in enumerate(batches, first):
        if isinstance(batch, Item):
            yield batch
        else:
            yield from pictures_in(batch, number, samples)


def folder_of(loader: Any) -> Path | None:
    """Return the folder that a loader's file names are relative to, or None if it has no files."""
    source = getattr(loader, "source", loader)
    return source.root.resolve() if isinstance(source, FileSource | ClipSet) else None


def _of_dataset(
    dataset: Any, config: LoaderConfig, kind: str, samples: SampleFormat
) -> Stream | HeldOut:
    if config.frames:
        raise InputError("`frames` needs a `path`. Pass a Dataset of your own as a DataLoader.")
    has_index = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    if kind == "train" and not has_index:
        return SequentialStream(dataset, config, samples)
    items = dataset if has_index else list(iterate(dataset, 0, config.limit, samples))
    if not len(source := DatasetSource(items, config.limit, samples)):
        raise InputError(f"{type(dataset).__name__} is empty. Check its arguments.")
    if kind != "train":
        return HeldOut(source, config, named=kind == "infer")
    stream = _ready(ShuffledStream(source, config), [])
    stream.notes += [f"its first item: {change}" for change in source.pictures(0)[0].conversions]
    return stream


def _of_images(
    path: str, config: LoaderConfig, kind: str, samples: SampleFormat
) -> Stream | HeldOut:
    root, names, notes = list_images(path, kind, config.split, arrays=samples != RGB8)
    description = path if path in SAMPLES else str(root)
    files = FileSource(root, names[: config.limit], description, notes=notes, samples=samples)
    if kind != "train":
        return HeldOut(files, config, named=kind == "infer")
    skipped = files.keep_croppable(config)
    if not len(files):
        names_a_cure = isinstance(skipped[0], OtherSamples)
        cure = "" if names_a_cure else ". Lower `crop`, or use other images."
        raise InputError(f"no image is usable: {skipped[0]}{cure}")
    stream = ShuffledStream if config.cache is False else CachedStream
    return _ready(stream(files, config), skipped)


def _of_frames(path: str, frames: int, config: LoaderConfig, kind: str) -> Stream | HeldOut:
    root, names, notes = list_frames_or_clips(path, kind, config.split)
    # Training takes a run from every frame on, and validation sees no frame twice.
    stride = 1 if kind == "train" else frames
    if is_clip(names[0]):
        return _of_video(
            VideoFiles(root, names[: config.limit], notes), frames, stride, config, kind
        )
    runs = Runs(numbered_clips(names), frames, stride, config.limit)
    files = FileSource(root, runs.names, str(root), notes=notes)
    if kind != "train":
        return HeldOut(FrameSource(files, runs), config)
    skipped = files.keep_croppable(config)
    runs.keep_whole([name in files.headers for name in runs.names])
    if not len(source := FrameSource(files, runs)):
        raise InputError(f"no run is usable: {skipped[0]}. Lower `crop`, or use other frames.")
    return _ready(ShuffledStream(source, config), skipped)


def _of_video(
    files: VideoFiles, frames: int, stride: int, config: LoaderConfig, kind: str
) -> Stream | HeldOut:
    skipped = files.keep_croppable(config)
    if skipped and (kind != "train" or not len(files)):
        raise skipped[0]
    runs = Runs(files.frame_names(), frames, stride, config.limit)
    files.use(runs.names)
    if kind == "train":
        return _ready(ShuffledStream(FrameSource(files, runs), config), skipped)
    files.fill_cache(workers_for(config.workers))  # or each short run would cost a seek, each time
    return HeldOut(FrameSource(files, runs), config)


def _ready(stream: ShuffledStream, skipped: list[InputError]) -> Stream:
    stream.sample(0, 0)  # a Dataset of the wrong kind fails here, before any training
    stream.skipped = list(map(str, skipped))
    stream.notes += [f"skipped: {reason}" for reason in skipped[:_NAMED_SKIPS]]
    if len(skipped) > _NAMED_SKIPS:
        stream.notes.append(f"skipped: {len(skipped) - _NAMED_SKIPS:,} more, which train.log names")
    return stream
