"""Reads training sets that are one array of patches, as CompressAI-Trainer's pregenerated ones."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from compressai_runner.config.schema import Crop, crop_sides
from compressai_runner.media.folders import holds_images
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

#: The side of the patches in a file that does not state it, as in CompressAI.
USUAL_SIDE = 256


class Patches:
    """The images in one `.npy` file of (images, height, width, 3).

    Args:
        path: The file. It may be NumPy's format, or bare bytes as `np.memmap` writes them.
        image_size: For bare bytes, each image's side or `[height, width]`. By default 256, which is
            refused if the pixels point to another width.
    """

    def __init__(self, path: str, image_size: Crop | None = None) -> None:
        self._given = path, image_size
        file = typed_path(path)
        try:
            self._array = np.load(file, "r") if _has_header(file) else _bare(file, image_size)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {file}: {cause}. Check the path and the file.") from None
        if self._array.ndim != 4:
            raise InputError(
                f"{file} has the shape {self._array.shape}, which is no set of images."
            )

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int) -> np.ndarray:
        return np.asarray(self._array[index])

    def __reduce__(self) -> tuple[Any, ...]:
        return Patches, self._given  # a worker maps the file itself, and gets no copy of it


def patches_at(path: str, kind: str, split: str | None) -> Patches | None:
    """Return the patches in a file, or in a folder's `training.npy` or `validation.npy`, if any."""
    file = typed_path(path)
    if os.path.isdir(file):
        file /= "training.npy" if (split or kind).startswith("train") else "validation.npy"
    if file.suffix.lower() != ".npy" or not os.access(file, os.R_OK) or holds_images(path):
        return None
    try:
        is_one_image = _has_header(file) and np.load(file, "r").ndim < 4
    except ValueError:  # damaged, which `Patches` reports
        is_one_image = False
    return None if is_one_image else Patches(str(file))


def _has_header(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(6) == np.lib.format.MAGIC_PREFIX


def _bare(file: Path, size: Crop | None) -> np.ndarray:
    values, (height, width) = np.memmap(file, np.uint8, "r"), crop_sides(size or USUAL_SIDE)
    if len(values) % (height * width * 3) or (size is None and _has_other_width(values, width)):
        raise InputError(
            f"{file} has no header, and is damaged or not of {width}x{height} RGB patches. Give "
            "their size, as in `dataset: {type: patches, path: FILE, image_size: [HEIGHT, WIDTH]}`."
        )
    return values.reshape(-1, height, width, 3)


def _has_other_width(values: np.ndarray, width: int) -> bool:
    """Return whether pixels are clearly more like their neighbours above at another width."""
    pixels = values.reshape(-1, 3)
    places = np.arange(0, len(pixels) - 8192, len(pixels) // 64)[:, None] + np.arange(8192)
    green = pixels[places, 1].astype(np.int16)

    def roughness(step: int) -> float:
        return float(np.abs(green[:, step : step + 4096] - green[:, :4096]).mean())

    others = [side for side in range(32, 4097) if len(pixels) % side == 0]
    return min(map(roughness, others)) < 0.9 * roughness(width)
