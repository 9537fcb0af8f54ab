"""Numbered images, from files or from a torch Dataset."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from compressai_runner.data.cache import HOME_VARIABLE, DecodedCache, stamp
from compressai_runner.data.reading import (
    Header,
    Picture,
    from_pillow,
    read_header,
    read_image,
    tally,
    to_uint8,
)
from compressai_runner.data.workers import progress
from compressai_runner.support import rng
from compressai_runner.support.console import warn
from compressai_runner.support.errors import InputError


class Source(Protocol):
    description: str

    def __len__(self) -> int: ...

    def read(self, index: int, seed: int = 0) -> Picture:
        """The image at `index`. Any randomness in reading it follows `seed`."""

    def fingerprint(self) -> str:
        """Changes when the content does, and not when it is only moved."""


class FileSource:
    def __init__(
        self, root: Path, names: list[str], description: str, notes: Iterable[str] = ()
    ) -> None:
        self.root = root
        self.names = names
        self.description = description
        self.notes = list(notes)
        #: Training images that are in it are not decoded again.
        self.cache = DecodedCache(root)
        #: Of a training set, once `keep_croppable` has chosen it.
        self.headers: dict[str, Header] = {}
        self._stamps: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int, seed: int = 0) -> Picture:
        name = self.names[index]
        if name in self.cache.entries:
            return Picture(name, self.cache.read(name))
        return read_image(self.root / name, name)

    def fingerprint(self) -> str:
        content = hashlib.sha256()
        for name in self.names:
            content.update(ascii((name, self.file_size(name))).encode())
        return f"{len(self)} images, digest {content.hexdigest()[:12]}"

    def path(self, name: str) -> str:
        """As text: making a Path takes longer than the system call that it is for."""
        return os.path.join(self.root, name)

    def file_size(self, name: str) -> int:
        known = self._stamps.get(name)
        return int(known.partition(" ")[0]) if known else os.path.getsize(self.path(name))

    def keep_croppable(self, crop: int, cached: bool) -> list[str]:
        """Drop the files that are unreadable or smaller than `crop`, and say why for each."""
        self._stamps = {name: stamp(self.path(name)) for name in self.names}
        known = self.cache.headers(self._stamps) if cached else {}
        reasons = []
        for name in progress(self.names, "reading headers"):
            try:
                header = known.get(name) or read_header(self.path(name))
                check_size(self.path(name), header.width, header.height, crop)
            except InputError as error:
                reasons.append(str(error))
            else:
                self.headers[name] = header
        self.names = list(self.headers)
        self.notes += tally((header.losses for header in self.headers.values()), "images")
        return reasons

    def fill_cache(self, workers: int) -> None:
        try:
            self.cache.open(self._stamps, self.headers, workers)
        except OSError as error:
            cause = error.strerror or str(error).strip().rpartition("\n")[2]
            warn(
                f"no cache of decoded images in {self.cache.folder.parent}, so reading is slower: "
                f"{cause}. Set {HOME_VARIABLE} to a folder on a larger local disk"
            )


class DatasetSource:
    """A Dataset with a length. Its own random transforms are seeded for each sample."""

    def __init__(self, dataset: Any, limit: int | None = None) -> None:
        self.dataset = dataset
        self.length = min(len(dataset), limit or len(dataset))
        self.description = type(dataset).__name__

    def __len__(self) -> int:
        return self.length

    def read(self, index: int, seed: int = 0) -> Picture:
        with rng.seeded(seed, index):
            return _picture(self.dataset[index], f"{index:06d}")

    def fingerprint(self) -> str:
        return f"{len(self)} items"


def iterate(dataset: Any, seed: int, limit: int | None) -> Iterator[Picture]:
    """One pass over a Dataset that has no index, as a pure function of `seed`."""
    with rng.seeded(seed):
        items = itertools.islice(dataset, limit)
    for index in itertools.count():
        with rng.seeded(seed, index):
            item = next(items, None)
        if item is None:
            return
        yield _picture(item, f"{index:06d}")


def check_size(name: str, width: int, height: int, crop: int) -> None:
    if min(width, height) < crop:
        raise InputError(f"{name} is {width}x{height}, smaller than the crop of {crop}")


def image_in(item: Any) -> Any:
    """The image in a sample or batch: itself, a tuple's first item, or a dict's `image` or `x`."""
    if isinstance(item, Mapping):
        return item["image"] if "image" in item else item.get("x", next(iter(item.values())))
    return item[0] if isinstance(item, tuple | list) else item


def _picture(item: Any, name: str) -> Picture:
    if isinstance(item, Picture):
        return item
    image = image_in(item)
    if isinstance(image, Image.Image):
        return Picture(name, *from_pillow(image))
    if not isinstance(image, Tensor | np.ndarray) or image.ndim not in (2, 3):
        raise InputError(f"item {name} is not a PIL image, or a tensor or array of 2 or 3 axes")
    pixels = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if pixels.shape[0] not in (1, 3):
        pixels = pixels.permute(2, 0, 1)
    if pixels.shape[0] not in (1, 3):
        raise InputError(f"item {name} has the shape {list(image.shape)}; it needs 1 or 3 channels")
    if pixels.dtype != torch.uint8:
        # Resampling overshoots a little; 0..255 and normalised values are far outside.
        if not pixels.is_floating_point() or pixels.min() < -0.25 or pixels.max() > 1.25:
            raise InputError(f"item {name} must be uint8, or floats from 0 to 1")
        pixels = pixels.float()
    return Picture(name, pixels.expand(3, -1, -1))


def pictures_in(batch: Any, number: int) -> list[Picture]:
    """An inference batch as 8-bit images on the CPU. Unnamed ones are named by batch `number`."""
    extras = batch if isinstance(batch, Mapping) else {}
    pictures = []
    for index, image in enumerate(image_in(batch)):
        name = str(extras["name"][index]) if "name" in extras else f"{number:06d}-{index}"
        conversions = tuple(extras["conversions"][index]) if "conversions" in extras else ()
        pictures.append(Picture(name, to_uint8(_picture(image, name).pixels).cpu(), conversions))
    return pictures
