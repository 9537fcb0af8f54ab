"""Finds what a file says about its colours, unless that is sRGB, which readers assume anyway."""

import functools
import io
import re
import struct
from typing import IO

import numpy as np
from PIL import Image, ImageCms, PngImagePlugin
from PIL.ExifTags import IFD, Interop

#: The PNG chunks that state a colour space without a profile.
CHUNKS = (b"cICP", b"gAMA", b"cHRM")
# The values for sRGB, from the PNG specification. Those of gAMA and cHRM are times 100,000.
_SRGB_CICP = bytes([1, 13, 0, 1])
_SRGB = {b"gAMA": [45455], b"cHRM": [31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000]}
# Adobe RGB has a gamma of 563/256, and differs from sRGB in its green.
_ADOBE_RGB = {
    b"gAMA": struct.pack(">I", 45471),
    b"cHRM": struct.pack(">8I", 31270, 32900, 64000, 33000, 21000, 71000, 15000, 6000),
}


@functools.lru_cache(maxsize=8)
def is_srgb(profile: bytes | None) -> bool:
    """Tell whether an ICC profile is absent, or moves no colour of a grid by over one level.

    Its name would not tell: that of linear sRGB has "sRGB" in it too.
    """
    if not profile:
        return True
    grid = np.mgrid[:256:15, :256:15, :256:15].T.reshape(1, -1, 3).astype(np.uint8)
    try:
        srgb = ImageCms.createProfile("sRGB")
        shown = ImageCms.profileToProfile(Image.fromarray(grid), io.BytesIO(profile), srgb)
    except ImageCms.PyCMSError:
        return False
    return bool(np.abs(np.asarray(shown, int) - grid).max() <= 1)


def stated(image: Image.Image, file: IO[bytes]) -> tuple[bytes, dict[bytes, bytes]]:
    """Return an image's ICC profile, and the PNG chunks that say what else its file does.

    Of several statements, the first in the order of the PNG specification counts: cICP, the
    profile, sRGB, and then gAMA and cHRM.
    """
    chunks, profile = _as_chunks(image, file), image.info.get("icc_profile")
    profile = b"" if is_srgb(profile) else image.info["icc_profile"]
    if b"cICP" in chunks and (profile or chunks[b"cICP"] != _SRGB_CICP):
        return profile, {b"cICP": chunks[b"cICP"]}  # the profile is for readers that know no cICP
    if image.info.get("icc_profile") or chunks.keys() & {b"cICP", b"sRGB"}:
        return profile, {}
    for name, data in chunks.items():
        values = np.frombuffer(data, ">i4", len(_SRGB[name]))
        if np.abs(values - _SRGB[name]).max() > 100:  # programs round them in various ways
            return b"", chunks
    return b"", {}


def _as_chunks(image: Image.Image, file: IO[bytes]) -> dict[bytes, bytes]:
    """Read what Pillow does not pass on."""
    chunks = {}
    if image.format == "PNG":
        file.seek(8)
        stream = PngImagePlugin.ChunkStream(file)
        while (chunk := stream.read())[0] != b"IDAT":
            name, start, length = chunk
            if name in (*CHUNKS, b"sRGB"):
                chunks[name] = file.read(min(length, 32))
            file.seek(start + length + 4)
    elif image.format == "AVIF":
        file.seek(0)
        found = re.search(rb"colrnclx\0(.)\0(.)", file.read(2**16), re.DOTALL)
        # The primaries and the transfer function, of which 2 means "unspecified".
        if found and (found[1] not in bytes([1, 2]) or found[2] not in bytes([13, 2])):
            chunks[b"cICP"] = found[1] + found[2] + _SRGB_CICP[2:]
    elif image.format in ("JPEG", "MPO"):
        exif = image.getexif()
        interop = exif.get_ifd(IFD.Interop) if IFD.Interop in exif.get_ifd(IFD.Exif) else {}
        if interop.get(Interop.InteropIndex) == "R03":  # which is how a camera says Adobe RGB
            chunks = _ADOBE_RGB
    return chunks
