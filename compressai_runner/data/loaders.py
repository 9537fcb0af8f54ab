"""Builds a loader of images or video from its settings."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from compressai_runner.config.components import DATASETS
from compressai_runner.config.schema import LoaderConfig, complete_loader, loader_kind
from compressai_runner.data.file_source import FileSource
from compressai_runner.data.frames import FrameSource, FrameStream, HeldOutFrames, runs_of
from compressai_runner.data.held_out import ClipSet, HeldOut
from compressai_runner.data.sources import DatasetSource, Source, iterate, pictures_in
from compressai_runner.data.streams.cached_stream import CachedStream
from compressai_runner.data.streams.stream import SequentialStream, ShuffledStream, Stream
from compressai_runner.media.folders import SAMPLES, holds_clips, list_images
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
        path, infers = config.path, kind == "infer"
        if path and infers and (config.frames or holds_clips(path, config.split)):
            return ClipSet(path, config)
        if config.frames:
            return _frames(config, config.frames, kind)
        if kind == "train":
            return _stream(config, dataset, samples)
        return HeldOut(_source(config, dataset, kind, samples), config, named=infers)


def items_in(
    batches: Iterable[Any], first: int = 0, samples: SampleFormat = RGB8
) -> Iterator[Item]:
    """Yield the images or clips of inference batches. Unnamed ones get the batch's number."""
    for number, batch in enumerate(batches, first):
        yield from [batch] if isinstance(batch, Item) else pictures_in(batch, number, samples)


def folder_of(loader: Any) -> Path | None:
    """Return the folder that a loader's file names are relative to, or None if it has no files."""
    source = getattr(loader, "source", loader)
    return source.root.resolve() if isinstance(source, FileSource | ClipSet) else None


def _frames(config: LoaderConfig, frames: int, kind: str) -> Stream | HeldOut:
    if not config.path:
        raise InputError("`frames` needs a `path`. Pass a Dataset of your own as a DataLoader.")
    root, names, _ = list_images(config.path, kind, config.split)
    # Training takes a run from every frame on, and validation sees no frame twice.
    runs = runs_of(names, frames, 1 if kind == "train" else frames)[: config.limit]
    files = FileSource(root, list(dict.fromkeys(name for run in runs for name in run)), str(root))
    if kind == "valid":
        return HeldOutFrames(FrameSource(files, runs), config)
    skipped = files.keep_croppable(config)
    if not len(source := FrameSource(files, runs)):
        raise InputError(f"no run is usable: {skipped[0]}. Lower `crop`, or use other frames.")
    return _ready(FrameStream(source, config), skipped)


def _has_index(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def _source(config: LoaderConfig, dataset: Any, kind: str, samples: SampleFormat) -> Source:
    if config.path:
        root, names, notes = list_images(config.path, kind, config.split, samples != RGB8)
        description = config.path if config.path in SAMPLES else str(root)
        return FileSource(root, names[: config.limit], description, notes, samples)
    items = dataset if _has_index(dataset) else list(iterate(dataset, 0, config.limit, samples))
    if not len(items):
        raise InputError(f"{type(dataset).__name__} is empty. Check its arguments.")
    return DatasetSource(items, config.limit, samples)


def _stream(config: LoaderConfig, dataset: Any, samples: SampleFormat) -> Stream:
    if dataset is not None and not _has_index(dataset):
        return SequentialStream(dataset, config, samples)
    if not isinstance(source := _source(config, dataset, "train", samples), FileSource):
        return _ready(ShuffledStream(source, config), [])
    skipped = source.keep_croppable(config)
    if not len(source):
        cure = (
            "" if isinstance(skipped[0], OtherSamples) else ". Lower `crop`, or use other images."
        )
        raise InputError(f"no image is usable: {skipped[0]}{cure}")
    kind = ShuffledStream if config.cache is False else CachedStream
    return _ready(kind(source, config), skipped)


def _ready(stream: ShuffledStream, skipped: list[InputError]) -> Stream:
    stream.sample(0, 0)  # a Dataset of the wrong kind fails here, before any training
    if isinstance(stream.source, DatasetSource):
        stream.notes += [f"its first item: {c}" for c in stream.source.read(0).conversions]
    stream.skipped = list(map(str, skipped))
    stream.notes += [f"skipped: {reason}" for reason in skipped[:_NAMED_SKIPS]]
    if len(skipped) > _NAMED_SKIPS:
        stream.notes.append(f"skipped: {len(skipped) - _NAMED_SKIPS:,} more, which train.log names")
    return stream
