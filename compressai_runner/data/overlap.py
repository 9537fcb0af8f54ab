"""Finds held-out images that are also in the training set, without decoding a large set.

Files are compared in steps, from cheap to costly, whatever their names. Each step keeps only those
that have a match on the other side, so few reach the costly steps.
"""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compressai_runner.data.file_source import FileSource
from compressai_runner.data.frames import files_of
from compressai_runner.data.held_out import HeldOut
from compressai_runner.data.streams.stream import Stream
from compressai_runner.media.folders import list_images
from compressai_runner.media.images.reading import read_header, read_image
from compressai_runner.media.samples import RGB8
from compressai_runner.store.run_folder import RunFolder
from compressai_runner.store.runs import stored_config
from compressai_runner.support.environment import expanded
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

#: How many pixels to decode of each set, to find a copy in another format. Kodak has 9.4 million.
PIXELS_TO_DECODE = 20_000_000
_FILES_TO_DECODE = 200
_PROBE_BYTES = 256

Key = Callable[[FileSource, str], Hashable]
#: A set's files that are still in question, with their latest key.
Side = tuple[FileSource, dict[str, Any]]


def note_overlaps(loaders: Mapping[str, Any]) -> None:
    """Tell each held-out loader what it shares with a training loader, also in its notes."""
    for (name, trained), (_, held) in itertools.permutations(loaders.items(), 2):
        if not (isinstance(trained, Stream) and isinstance(held, HeldOut)):
            continue
        train, test = (files_of(getattr(each, "source", None)) for each in (trained, held))
        if train and test and (pairs := copies(train, test)):
            first = min(pairs)
            held.trained_on |= pairs.keys()
            own, other = test.path(first), train.path(pairs[first])
            example = own if own == other else f"{own}, which is {other}"
            held.notes.append(
                f"{len(pairs):,} of its {len(test):,} images are in `{name}` too, such as "
                f"{example}. Scores on them flatter the model; keep the folders apart"
            )


def trained_on(config: Mapping[str, Any], test: FileSource, homes: Sequence[str] = ()) -> list[str]:
    """Return the names of the test images that a run, or one that it started from, trained on.

    A relative path starts at one of `homes`, or else here. A folder that is gone has none.
    """

    def located(path: str) -> str:
        tried = (os.path.join(expanded(home), expanded(path)) for home in homes)
        return next(filter(os.path.exists, tried), expanded(path))

    places, found, starts = set(_training_places(config)), set[str](), set[str]()
    with contextlib.suppress(InputError):
        while (start := config.get("init_from") or config.get("load_from")) and start not in starts:
            starts.add(start)
            source = typed_path(located(start))
            config = stored_config(RunFolder(source if source.is_dir() else source.parent.parent))
            places.update(_training_places(config))
    for path, split, limit in places:
        with contextlib.suppress(InputError):
            root, names, _ = list_images(located(path), "train", split, arrays=test.samples != RGB8)
            train = FileSource(root, names[:limit], path, samples=test.samples)
            found.update(copies(train, test))
    return sorted(found)


def _training_places(config: Mapping[str, Any]) -> Iterator[tuple[str, str | None, int | None]]:
    """Yield the path, split and limit of each training loader, in each stage."""
    shared = config.get("loaders") or {}
    changes = [stage.get("loaders") or {} for stage in (config.get("stages") or {}).values()]
    for loaders in changes or [{}]:
        for name in (name for name in {*shared, *loaders} if name.startswith("train")):
            spec = {**(shared.get(name) or {}), **(loaders.get(name) or {})}
            if spec.get("path") and loaders.get(name, spec) is not None:
                yield spec["path"], spec.get("split"), spec.get("limit")


def copies(train: FileSource, test: FileSource) -> dict[str, str]:
    """Map the name of each test image that is found among the training images to its name there."""
    sides: list[Side] = [(source, dict.fromkeys(source.names)) for source in (train, test)]
    found = _pairs(_sifted(sides, FileSource.file_size, _middle, _content))
    sides[1] = test, {name: None for name in test.names if name not in found}
    sides = _sifted(sides, _sides)
    stems = set.intersection(*({_stem(name) for name in names} for _, names in sides))
    return found | _pairs(_sifted([_affordable(side, stems) for side in sides], _pixels))


def _sifted(sides: list[Side], *keys: Key) -> list[Side]:
    for key in keys:
        keyed = [(source, _keys(source, names, key)) for source, names in sides]
        common = set.intersection(*(set(found.values()) for _, found in keyed))
        sides = [(s, {n: k for n, k in found.items() if k in common}) for s, found in keyed]
    return sides


def _keys(source: FileSource, names: Mapping[str, Any], key: Key) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(InputError, OSError):  # a bad file is named elsewhere
            found[name] = key(source, name)
    return found


def _pairs(sides: list[Side]) -> dict[str, str]:
    (_, train), (_, test) = sides
    by_key = {key: name for name, key in train.items()}
    return {name: by_key[key] for name, key in test.items()}


def _affordable(side: Side, stems: set[str]) -> Side:
    """Choose as many files as are quick to decode, first those with a namesake in the other set."""
    source, sizes = side
    chosen: dict[str, Any] = {}
    pixels = 0
    for name in sorted(sizes, key=lambda name: _stem(name) not in stems)[:_FILES_TO_DECODE]:
        if pixels < PIXELS_TO_DECODE:
            chosen[name] = None
            pixels += math.prod(sizes[name])
    return source, chosen


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0].lower()


def _middle(source: FileSource, name: str) -> Hashable:
    size = source.file_size(name)
    with open(source.path(name), "rb", buffering=0) as file:
        return hash((size, os.pread(file.fileno(), _PROBE_BYTES, size // 2)))


def _content(source: FileSource, name: str) -> Hashable:
    return hashlib.sha256(Path(source.path(name)).read_bytes()).digest()


def _sides(source: FileSource, name: str) -> Hashable:
    width, height, _ = source.headers.get(name) or read_header(source.path(name), source.samples)
    return min(width, height), max(width, height)


def _pixels(source: FileSource, name: str) -> Hashable:
    return read_image(source.root / name, samples=source.samples).digest
