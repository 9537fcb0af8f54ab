"""Saves decoded images without loss, and recognises them again."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin
from torch import Tensor

from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import SOFTWARE, atomic_writer

_LOSSLESS = {".png": "PNG", ".ppm": "PPM", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}


def check_image_name(path: Path, samples: SampleFormat = RGB8) -> None:
    """Raise InputError unless the name is that of a format which holds these samples."""
    endings = [*_LOSSLESS] if samples == RGB8 else [".tif", ".tiff"]
    fits_png = samples.channels <= 4 and samples.span[0] >= 0 and samples.span[1] < 2**16
    endings += [".png"] * (samples != RGB8 and fits_png and not samples.is_float) + [".npy"]
    if path.suffix.lower() not in endings:
        raise InputError(f"{path} must keep each pixel. End its name in {', '.join(endings)}.")


def write_image(path: Path, pixels: Tensor, samples: SampleFormat = RGB8) -> None:
    """Save pixels with the values that their file had, in the format that the name gives."""
    check_image_name(path, samples)
    stored, ending = np.moveaxis(samples.to_stored(pixels), 0, 2), path.suffix.lower()
    stored = np.ascontiguousarray(stored[..., 0] if samples.channels == 1 else stored)
    with atomic_writer(path) as file:
        if ending == ".npy":
            np.save(file, stored)
        elif samples == RGB8:
            mark = PngImagePlugin.PngInfo()
            mark.add_text("Software", SOFTWARE)
            Image.fromarray(stored).save(file, _LOSSLESS[ending], pnginfo=mark)
        elif ending == ".png":
            import imagecodecs

            file.write(imagecodecs.png_encode(stored))
        else:
            import tifffile

            layout = "contig" if samples.channels > 1 else None
            tifffile.imwrite(
                file, stored, photometric="minisblack", planarconfig=layout, software=SOFTWARE
            )


def is_our_image(path: Path) -> bool:
    """Return whether `write_image` wrote this file. A photo's PNG and imagery's TIFF show it."""
    import tifffile

    with contextlib.suppress(Exception), tifffile.TiffFile(path) as tiff:  # of any kind, on damage
        return tiff.pages.first.software == SOFTWARE
    try:
        with Image.open(path) as image:
            return image.info.get("Software") == SOFTWARE
    except (OSError, Image.DecompressionBombError):
        return False
