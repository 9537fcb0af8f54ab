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
from compressai_runner.data.streams.cropping import Cropper
from compressai_runner.data.streams.stream import SequentialStream, ShuffledStream, Stream
from compressai_runner.data.workers import spare_cores
from compressai_runner.media.folders import (
    SAMPLES,
    find_clips,
    find_images,
    holds_clips,
    list_images,
)
from compressai_runner.media.item import Item
from compressai_runner.support.errors import InputError

_NAMED_SKIPS = 10


def build_loader(name: str, spec: Mapping[str, Any]) -> Stream | HeldOut:
    kind, config = loader_kind(name), complete_loader(name, spec)
    key = f"loaders.{name}.{'path' if config.path else 'dataset'}"
    dataset = None if config.path else DATASETS.build(config.dataset, key)
    try:
        if config.frames or (
            kind == "infer" and config.path and holds_clips(config.path, config.split)
        ):
            return _video(config, kind)
        if kind == "train":
            return _stream(config, dataset)
        source = _source(config, dataset, kind)
        workers = _workers(config, few=len(source) < 100)
        batch_size, every = config.batch_size or 1, config.every or 1
        return HeldOut(source, kind == "infer", config.crop, batch_size, every, workers)
    except InputError as error:
        raise InputError(str(error), key) from None


def items_in(batches: Iterable[Any], first: int = 0) -> Iterator[Item]:
    """Yield the images or clips of inference batches. Unnamed ones get the batch's number."""
    for number, batch in enumerate(batches, first):
        yield from [batch] if isinstance(batch, Item) else pictures_in(batch, number)


def folder_of(loader: Any) -> Path | None:
    """Where the names of an inference loader's files start from, if it has files."""
    source = getattr(loader, "source", loader)
    return source.root.resolve() if isinstance(source, FileSource | ClipSet) else None


def _video(config: LoaderConfig, kind: str) -> Stream | HeldOut:
    if not config.path:
        raise InputError("`frames` needs a `path`. Pass a Dataset of your own as a DataLoader.")
    if kind == "infer":
        root, names = find_clips(config.path, config.split)
        return ClipSet(root, names[: config.limit], config.frames, config.every or 1)
    assert config.frames and config.batch_size
    root, names = find_images(config.path, kind, config.split)
    # Training takes a run from every frame on, and validation sees no frame twice.
    runs = runs_of(names, config.frames, 1 if kind == "train" else config.frames)[: config.limit]
    files = FileSource(root, list(dict.fromkeys(name for run in runs for name in run)), str(root))
    if kind == "valid":
        workers = _workers(config, few=len(files) < 100)
        settings = config.crop, config.batch_size, config.every or 1, workers
        return HeldOutFrames(FrameSource(files, runs), *settings)
    assert config.crop
    skipped = files.keep_croppable(config.crop, cached=config.cache is not False)
    if not len(source := FrameSource(files, runs)):
        raise InputError(f"no run is usable: {skipped[0]}. Lower `crop`, or use other frames.")
    cropper, workers = Cropper(config.crop, config.augment or []), _workers(config, few=False)
    return _ready(FrameStream(source, cropper, config.batch_size, workers, config.cache), skipped)


def _has_index(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def _source(config: LoaderConfig, dataset: Any, kind: str) -> Source:
    if config.path:
        root, names, notes = list_images(config.path, kind, config.split)
        description = config.path if config.path in SAMPLES else str(root)
        return FileSource(root, names[: config.limit], description, notes)
    items = dataset if _has_index(dataset) else list(iterate(dataset, 0, config.limit))
    if not len(items):
        raise InputError(f"{type(dataset).__name__} is empty. Check its arguments.")
    return DatasetSource(items, config.limit)


def _stream(config: LoaderConfig, dataset: Any) -> Stream:
    assert config.crop and config.batch_size
    cropper = Cropper(config.crop, config.augment or [])
    if dataset is not None and not _has_index(dataset):
        return SequentialStream(dataset, config.limit, cropper, config.batch_size)
    source = _source(config, dataset, "train")
    skipped = []
    if isinstance(source, FileSource):
        skipped = source.keep_croppable(config.crop, cached=config.cache is not False)
    if not len(source):
        raise InputError(f"no image is usable: {skipped[0]}. Lower `crop`, or use other images.")
    stream = ShuffledStream(source, cropper, config.batch_size, _workers(config, few=False))
    if isinstance(source, FileSource) and config.cache is not False:
        stream = CachedStream(source, cropper, config.batch_size, config.workers, config.cache)
    return _ready(stream, skipped)


def _ready(stream: ShuffledStream, skipped: list[str]) -> Stream:
    stream.sample(0, 0)  # a Dataset of the wrong kind fails here, before any training
    if isinstance(stream.source, DatasetSource):
        stream.notes += [f"its first item: {c}" for c in stream.source.read(0).conversions]
    stream.skipped = skipped
    stream.notes += [f"skipped: {reason}" for reason in skipped[:_NAMED_SKIPS]]
    if len(skipped) > _NAMED_SKIPS:
        stream.notes.append(f"skipped: {len(skipped) - _NAMED_SKIPS:,} more, which train.log names")
    return stream


def _workers(config: LoaderConfig, few: bool) -> int:
    if config.workers is not None:
        return config.workers
    return 0 if few else spare_cores()
