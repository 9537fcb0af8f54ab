"""What an image's file holds beside its pixels, and `decode` gives back without loss."""

import lzma
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np

from compressai_runner.media.images.colour_space import CHUNKS
from compressai_runner.support.errors import InputError

#: The most bytes of all but the alpha. A printer's profile has a few million.
MAX_BYTES = 2**24
#: The TIFF tags of imagery that are kept, with their types: that 0 is white, the orientation,
#: GeoTIFF's six, GDAL's metadata and value for no data, and a satellite's rational polynomials.
TAGS = {262: "H", 274: "H", 33550: "d", 33922: "d", 34264: "d", 34735: "H", 34736: "d", 34737: "s"}
TAGS |= {42112: "s", 42113: "s", 50844: "d"}
_LZMA: dict[str, Any] = {
    "format": lzma.FORMAT_RAW,
    "filters": [{"id": lzma.FILTER_LZMA2, "dict_size": 2**20}],
}


@dataclass(frozen=True)
class Sidecar:
    """All is empty for an opaque photo in sRGB. docs/reference/formats.md gives the layout."""

    #: As uint8 of (height, width).
    alpha: np.ndarray | None = None
    profile: bytes = b""
    #: Whether the profile is that of a gray image, so that the decoded one must be gray too.
    is_gray: bool = False
    #: Any of `colour_space.CHUNKS`.
    chunks: dict[bytes, bytes] = field(default_factory=dict)
    #: Any of `TAGS`, with their values' bytes in little-endian order.
    tags: dict[int, bytes] = field(default_factory=dict)

    def pack(self) -> bytes:
        """Return the bytes to store, of which an empty sidecar has none."""
        rest = [self.profile, self.is_gray, self.chunks, self.tags]
        if self.alpha is None and not any(rest):
            return b""
        if len(msgpack.packb(rest)) > MAX_BYTES:
            raise InputError(f"its profile and tags take over {MAX_BYTES:,} bytes. Remove them.")
        steps = b"" if self.alpha is None else np.diff(self.alpha, prepend=np.uint8(0)).tobytes()
        return lzma.compress(msgpack.packb([steps, *rest]), **_LZMA)

    @classmethod
    def unpack(cls, data: bytes, width: int, height: int) -> "Sidecar":
        """Read what `pack` gave for an image of this size, or raise ValueError."""
        if not data:
            return cls()
        try:
            most_bytes = width * height + MAX_BYTES + 8  # with the mark and length of `steps`
            # Whatever inflates beyond the limit is cut there, and so fails to parse.
            packed = lzma.LZMADecompressor(**_LZMA).decompress(data, most_bytes)
            most: dict[str, Any] = {"max_array_len": 5, "max_map_len": len(TAGS)}
            steps, *rest = msgpack.unpackb(packed, use_list=False, strict_map_key=False, **most)
            rows = np.frombuffer(steps, np.uint8).reshape(height, width) if steps else None
            found = cls(None if rows is None else rows.cumsum(1, np.uint8), *rest)
            values = found.profile, *found.chunks.values(), *found.tags.values()
            is_known = found.chunks.keys() <= {*CHUNKS} and found.tags.keys() <= {*TAGS}
            if is_known and all(type(value) is bytes for value in values):
                return found
        except (lzma.LZMAError, msgpack.UnpackException, TypeError, AttributeError):
            pass
        raise ValueError
