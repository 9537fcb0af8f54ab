"""Saves decoded images without loss."""

import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base as Tag
from torch import Tensor

from compressai_runner.media.images.sidecar import TAGS, Sidecar
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import SOFTWARE
from compressai_runner.support.outputs import Output

_LOSSLESS = {".png": "PNG", ".ppm": "PPM", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}
_NOTHING = Sidecar()
_PNG_HEADER_BYTES = 33


def endings_for(samples: SampleFormat, sidecar: Sidecar) -> list[str]:
    """Return the endings of the formats that hold and show all of an image, the usual one first."""
    endings = [*_LOSSLESS] if samples == RGB8 else [".tif", ".tiff"]
    fits_png = samples.channels <= 4 and samples.span[0] >= 0 and samples.span[1] < 2**16
    if samples != RGB8 and fits_png and not samples.is_float:
        endings.append(".png")
    if sidecar.chunks and ".png" in endings:
        return [".png"]
    if sidecar.alpha is not None or sidecar.profile:
        return [ending for ending in endings if ending in (".png", ".tif", ".tiff")]
    return [*endings, ".npy"]


def check_image_name(path: Path, samples: SampleFormat = RGB8, sidecar: Sidecar = _NOTHING) -> None:
    """Raise InputError unless the name has one of `endings_for` the image."""
    if (ending := path.suffix.lower()) not in (endings := endings_for(samples, sidecar)):
        kept = "each pixel"
        if ending in endings_for(samples, _NOTHING):
            kept = "the colour space" if sidecar.alpha is None or sidecar.chunks else "the alpha"
        raise InputError(f"{path} must keep {kept}. End its name in {', '.join(endings)}.")


def write_image(
    path: Path, pixels: Tensor, samples: SampleFormat = RGB8, sidecar: Sidecar = _NOTHING
) -> None:
    """Save pixels with the values that their file had, in the format that the name gives."""
    check_image_name(path, samples, sidecar)
    with Output(path, force=True).writer() as file:
        save_image(file, path.suffix.lower(), pixels, samples, sidecar)


def save_image(
    file: IO[bytes], ending: str, pixels: Tensor, samples: SampleFormat, sidecar: Sidecar
) -> None:
    """Write an image to an open file, in the format of an ending that `check_image_name` took."""
    stored = np.moveaxis(samples.to_stored(pixels[: samples.channels]), 0, 2)
    stored = np.ascontiguousarray(stored[..., 0] if samples.channels == 1 else stored)
    if ending == ".npy":
        np.save(file, stored)
    elif samples == RGB8:
        _save_photo(file, _LOSSLESS[ending], Image.fromarray(stored), sidecar)
    elif ending == ".png":
        _save_imagery_png(file, stored, sidecar)
    else:
        _save_imagery_tiff(file, stored, sidecar)


def _save_photo(file: IO[bytes], kind: str, image: Image.Image, sidecar: Sidecar) -> None:
    if sidecar.is_gray:
        image = image.convert("L")
    if sidecar.alpha is not None:
        image.putalpha(Image.fromarray(sidecar.alpha))
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Software", SOFTWARE)
    for name, data in sidecar.chunks.items():
        chunks.add(name, data)
    image.save(file, kind, pnginfo=chunks, icc_profile=sidecar.profile)


def _save_imagery_png(file: IO[bytes], stored: np.ndarray, sidecar: Sidecar) -> None:
    import imagecodecs

    png = imagecodecs.png_encode(stored)  # which writes 16-bit colour, but no chunks
    file.write(png[:_PNG_HEADER_BYTES])
    if sidecar.profile:
        PngImagePlugin.putchunk(file, b"iCCP", b"ICC Profile\0\0", zlib.compress(sidecar.profile))
    for name, data in sidecar.chunks.items():
        PngImagePlugin.putchunk(file, name, data)
    file.write(png[_PNG_HEADER_BYTES:])


def _save_imagery_tiff(file: IO[bytes], stored: np.ndarray, sidecar: Sidecar) -> None:
    import tifffile

    given, photometric = dict(sidecar.tags), "minisblack"
    if given.pop(Tag.PhotometricInterpretation, None):
        photometric = "miniswhite"
    elif sidecar.profile and stored.ndim == 3 and stored.shape[2] >= 3:
        photometric = "rgb"
    tags: list[Any] = [(code, TAGS[code], None, data, True) for code, data in given.items()]
    if sidecar.profile:
        tags.append((Tag.InterColorProfile, 7, None, sidecar.profile, True))  # 7 is "undefined"
    tifffile.imwrite(
        file,
        stored,
        byteorder="<",
        photometric=photometric,
        planarconfig="contig" if stored.ndim == 3 else None,
        software=SOFTWARE,
        extratags=tags,
    )
