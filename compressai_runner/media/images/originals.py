"""Reads an image for `encode`: its pixels and its sidecar, or a refusal if more would be lost."""

import contextlib
import struct
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from compressai_runner.media.images import bands, colour_space, depth, reading
from compressai_runner.media.images.alpha import keyed_alpha
from compressai_runner.media.images.sidecar import TAGS, Sidecar
from compressai_runner.media.item import Picture
from compressai_runner.media.samples import RGB8, SampleFormat

_SEVERAL = "it has several pages or frames, and a coded file holds one. Save each in its own file"
# The sidecar makes these good, or else the file is refused.
_UNDONE = {reading.NO_ALPHA, reading.FILLED, reading.NO_PROFILE, reading.ONE_FRAME}


def read_original(path: Path, samples: SampleFormat) -> tuple[Picture, Sidecar]:
    """Return what `read_image` does, with only the conversions that stay, and the sidecar."""
    with reading.opened(path) as file:
        found = _photo(file) if reading.is_photo(file, samples) else None
    if found is None:
        imagery = reading.read_image(path, samples=samples)
        with reading.opened(path) as file:
            found = imagery, _beside_imagery(file, imagery.conversions, samples)
    picture, sidecar = found
    staying = tuple(change for change in picture.conversions if change not in _UNDONE)
    return Picture(path.name, picture.pixels, staying), sidecar


def _photo(file: IO[bytes]) -> tuple[Picture, Sidecar]:
    with reading.identified(file) as image:
        _check_single(image, file)
        if image.mode in ("CMYK", "LAB") and image.info.get("icc_profile"):
            raise ValueError(
                f"its colour profile is for {image.mode}, and would not fit the decoded RGB. "
                "Convert it to RGB in a program that applies profiles"
            )
        if image.mode.endswith("A") and (white := depth.white_of(image)) > 255:
            stored = bands.read_bands(file, len(image.mode))
            if stored is not None and (stored[-1].astype(np.uint32) * 255 % white).any():
                raise ValueError("its alpha has over 8 bits, and 8 are kept. Save it with 8 bits")
        profile, chunks = colour_space.stated(image, file)
        pixels, conversions, alpha = reading.taken_apart(image)
    is_gray = reading.GRAY in conversions and profile[16:20] == b"GRAY"  # its header's data space
    return Picture("", pixels, conversions), Sidecar(alpha, profile, is_gray, chunks)


def _beside_imagery(
    file: IO[bytes], conversions: tuple[str, ...], samples: SampleFormat
) -> Sidecar:
    if bands.is_tiff(file):
        first, *others = _pages(file)
        if any((page.shape, page.dtype) != (first.shape, first.dtype) for page in others):
            raise ValueError(_SEVERAL)  # those that are alike were read as bands
        found = {code: _bytes_of(tag, file) for code in TAGS if (tag := first.tags.get(code))}
        if first.tags.valueof(Tag.Orientation) == 1:
            del found[Tag.Orientation]
        if first.tags.valueof(Tag.PhotometricInterpretation):
            del found[Tag.PhotometricInterpretation]
        profile = first.tags.valueof(Tag.InterColorProfile)
        return Sidecar(profile=b"" if colour_space.is_srgb(profile) else profile, tags=found)
    with contextlib.suppress(Image.UnidentifiedImageError), Image.open(file) as image:
        _check_single(image, file)
        keyed = keyed_alpha(image)
        if reading.NO_ALPHA in conversions or (keyed and not np.asarray(keyed).all()):
            raise ValueError(
                f"it has clear pixels, which only a bundle of {RGB8} keeps, and this one codes "
                f"{samples}. Save it without transparency"
            )
        profile, chunks = colour_space.stated(image, file)
        turn = image.getexif().get(Tag.Orientation) if image.format == "PNG" else None
        tags: dict[int, bytes] = {}
        if turn in range(2, 9):  # its samples were read as they are stored
            tags[Tag.Orientation] = struct.pack("<H", turn)
        return Sidecar(profile=profile, chunks=chunks, tags=tags)
    return Sidecar()


def _check_single(image: Any, file: IO[bytes]) -> None:
    """Raise ValueError if the file has a second picture, other than a preview of the first."""
    has_several = getattr(image, "is_animated", False)
    if has_several and image.format == "TIFF":
        has_several = len(_pages(file)) > 1
    elif has_several and image.format == "MPO":  # a phone adds a preview or a gain map
        kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]
        has_several = any(kind.startswith("Multi-Frame") for kind in kinds)
    if has_several:
        raise ValueError(_SEVERAL)


def _pages(file: IO[bytes]) -> list[Any]:
    """Return a TIFF's first page, and the others that are not marked as thumbnails or overviews."""
    with bands.tiff_file(file) as tiff:
        first, *others = (page.aspage() for page in tiff.pages)
        return [first, *(page for page in others if not page.is_reduced)]


def _bytes_of(tag: Any, file: IO[bytes]) -> bytes:
    if TAGS[tag.code] != "s":
        return np.asarray(tag.value, f"<{TAGS[tag.code]}").tobytes()
    file.seek(tag.valueoffset)  # tifffile would strip and decode the text
    return file.read(tag.count)
