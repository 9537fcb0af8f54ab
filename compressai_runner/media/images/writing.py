"""Saves decoded images without loss, and recognises them again."""

from pathlib import Path

from PIL import Image, PngImagePlugin
from torch import Tensor

from compressai_runner.support.errors import InputError
from compressai_runner.support.files import SOFTWARE, atomic_writer

_LOSSLESS = {".png": "PNG", ".ppm": "PPM", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}


def check_image_name(path: Path) -> None:
    """Raise InputError unless the name is that of a format which `write_image` has."""
    if path.suffix.lower() not in _LOSSLESS:
        raise InputError(f"{path} must keep each pixel. End its name in {', '.join(_LOSSLESS)}.")


def write_image(path: Path, pixels: Tensor) -> None:
    """Save 8-bit RGB pixels of (3, height, width), in the format that the name gives."""
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", SOFTWARE)
    with atomic_writer(path) as file:
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        image.save(file, _LOSSLESS[path.suffix.lower()], pnginfo=mark)


def is_our_image(path: Path) -> bool:
    """Return whether `write_image` wrote this file, which only a PNG can show."""
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == SOFTWARE
    except (OSError, Image.DecompressionBombError):
        return False
