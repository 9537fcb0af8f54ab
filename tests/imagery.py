"""Small scans and scenes, made of real photos, for the tests of images that are not 8-bit RGB."""

from pathlib import Path

import numpy as np
import skimage.data
import tifffile


def scene(bands=6, low=0, high=4095, dtype="u2", height=70, width=90, top=100):
    """An array of (height, width, bands) that reaches both limits, with detail below 8 bits."""
    photo = skimage.data.astronaut()[top : top + height, 150 : 150 + width] / 255
    random = np.random.default_rng(top)
    mixed = (
        photo @ random.dirichlet(np.ones(3), bands).T + random.random((*photo.shape[:2], 1)) / 99
    )
    values = low + (high - low) * (mixed - mixed.min()) / np.ptp(mixed)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def write_tiff(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    several = {"planarconfig": "contig"} if array.shape[2] > 1 else {}
    tifffile.imwrite(path, array if several else array[..., 0], photometric="minisblack", **several)
    return Path(path)


def write_set(**form):
    """Writes scenes/train and scenes/test, and returns the one test image."""
    for n in range(3):
        write_tiff(f"scenes/train/{n}.tif", scene(top=50 * n, **form))
    write_tiff("scenes/test/held.tif", held := scene(top=200, **form))
    return held


class Scans(list):
    """A Dataset that gives the training images of `write_set` as their files hold them."""

    def __init__(self):
        super().__init__(map(tifffile.imread, sorted(Path("scenes/train").iterdir())))


class Fixed(list):
    """A Dataset of these items."""

    def __init__(self, items):
        super().__init__(items)
