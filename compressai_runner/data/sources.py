"""Defines a source of indexed images, and finds the images in a Dataset's items and batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from compressai_runner.media.images.bands import as_pixels
from compressai_runner.media.images.medium import images_of
from compressai_runner.media.images.reading import GRAY, from_pillow
from compressai_runner.media.item import Picture
from compressai_runner.media.medium import Medium
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support import rng
from compressai_runner.support.console import plural
from compressai_runner.support.errors import InputError, blaming


class Source:
    """The base of the sets whose items, images or runs of frames, are read by index."""

    #: Where the items come from.
    description: str
    medium: Medium
    notes: Sequence[str] = ()

    def __len__(self) -> int:
        raise NotImplementedError

    def __str__(self) -> str:
        return f"{plural(len(self), 'image')} in {self.description}"

    def pictures(self, index: int, seed: int = 0) -> Iterable[Picture]:
        """Read an item's one image, or its frames. Any randomness in that follows `seed`."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return text that identifies the data, and stays the same if it is only moved."""
        return f"{len(self)} items"


class DatasetSource(Source):
    """Wraps a Dataset that has a length, seeding its transforms for each sample."""

    def __init__(self, dataset: Any, limit: int | None, samples: SampleFormat) -> None:
        self.dataset, self.medium = dataset, images_of(samples)
        self.length = min(len(dataset), limit or len(dataset))
        self.description = type(dataset).__name__

    def __len__(self) -> int:
        return self.length

    def pictures(self, index: int, seed: int = 0) -> list[Picture]:
        with rng.seeded(seed, index):
            return [_picture(self.dataset[index], f"{index:06d}", self.medium.samples)]


def iterate(dataset: Any, seed: int, limit: int | None, samples: SampleFormat) -> Iterator[Picture]:
    """Yield one pass over a Dataset that has no index. Its randomness depends only on `seed`."""
    with rng.seeded(seed):
        items = itertools.islice(dataset, limit)
    for index in itertools.count():
        with rng.seeded(seed, index):
            item = next(items, None)
        if item is None:
            return
        yield _picture(item, f"{index:06d}", samples)


def check_size(name: str, width: int, height: int, crop: tuple[int, int]) -> None:
    """Raise InputError if an image is smaller than a crop of (height, width)."""
    if height < crop[0] or width < crop[1]:
        shown = crop[0] if crop[0] == crop[1] else f"{crop[1]} across and {crop[0]} down"
        raise InputError(f"{name} is {width}x{height}, smaller than the crop of {shown}")


def image_in(item: Any) -> Any:
    """Return the image in a sample or batch.

    That is a tuple's first item, a dict's `image`, `x` or first value, or else the item itself.
    """
    if isinstance(item, Mapping):
        return item["image"] if "image" in item else item.get("x", next(iter(item.values())))
    return item[0] if isinstance(item, tuple | list) else item


def _picture(item: Any, name: str, samples: SampleFormat, *, in_batch: bool = False) -> Picture:
    """Convert an item, which has samples as a file would, or floats from 0 to 1.

    Under a range of floats, a Dataset's are taken as a file's, and only a batch's as scaled.
    """
    if isinstance(item, Picture):
        return item
    image = image_in(item)
    if isinstance(image, Image.Image):
        if samples == RGB8:
            return Picture(name, *from_pillow(image))
        stored = np.atleast_3d(np.asarray(image.convert() if image.mode == "P" else image))
        with blaming(f"item {name}"):
            return Picture(name, as_pixels(np.moveaxis(stored, 2, 0), samples))
    if not isinstance(image, Tensor | np.ndarray) or image.ndim not in (2, 3):
        raise InputError(f"item {name} is not a PIL image, or a tensor or array of 2 or 3 axes")
    pixels = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    counts = (1, samples.channels) if samples == RGB8 else (samples.channels,)
    if pixels.shape[0] not in counts:
        pixels = pixels.permute(2, 0, 1)
    if pixels.shape[0] not in counts:
        raise InputError(
            f"item {name} has the shape {list(image.shape)}; it needs "
            f"{' or '.join(map(str, counts))} channels, unless task.channels says otherwise"
        )
    # Resampling overshoots a little; 0..255 and normalised values are far outside.
    is_scaled = pixels.is_floating_point() and (in_batch or not samples.is_float)
    if is_scaled and not (pixels.min() < -0.25 or pixels.max() > 1.25):
        pixels = pixels.float()
    elif is_scaled or (samples == RGB8 and pixels.dtype != torch.uint8):
        whole = "uint8" if samples == RGB8 else "whole samples"
        raise InputError(f"item {name} must be {whole}, or floats from 0 to 1")
    elif samples != RGB8:
        with blaming(f"item {name}"):
            pixels = as_pixels(pixels.cpu().numpy(), samples)
    conversions = (GRAY,) if len(pixels) < samples.channels else ()
    return Picture(name, pixels.expand(samples.channels, -1, -1), conversions)


def pictures_in(batch: Any, number: int, samples: SampleFormat = RGB8) -> list[Picture]:
    """Split an inference batch into whole samples on the CPU, naming unnamed ones by `number`."""
    extras = batch if isinstance(batch, Mapping) else {}
    pictures = []
    for index, image in enumerate(image_in(batch)):
        name = str(extras["name"][index]) if "name" in extras else f"{number:06d}-{index}"
        found = _picture(image, name, samples, in_batch=True)
        changes = extras["conversions"][index] if "conversions" in extras else found.conversions
        pictures.append(Picture(name, samples.quantize(found.pixels).cpu(), tuple(changes)))
    return pictures
