"""Names the files in which `evaluate` keeps each bitstream and decoded picture."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.learned.formats.container import SUFFIX
from compressai_runner.codecs.standard import CODECS
from compressai_runner.media.item import Item
from compressai_runner.media.medium import Kept
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import slug
from compressai_runner.support.outputs import check_writable


def check_folder(keep: Path, data: Path) -> None:
    """Raise InputError if the files cannot go into this folder, or would join the data."""
    if data.is_dir() and keep.resolve().is_relative_to(data.resolve()):
        raise InputError(
            f"{keep} lies in {data}, so its pictures would be scored next. Keep them elsewhere."
        )
    check_writable(keep)


class KeptFiles:
    """The files of one rate point, in a folder of their own.

    The folder's name ends in a hash of the point's key and of the items. So whatever is in it came
    from this very measurement, and no other one overwrites it.
    """

    def __init__(self, keep: Path, codec: Codec, key: str, items: Sequence[Item]) -> None:
        content = repr([key, *((item.name, item.digest) for item in items)])
        text = str(codec.origin.get("source", type(codec).__name__))
        source = Path(slug(text.partition("/")[0]) if text in CODECS and "=" in text else text)
        name = source.parts[-3] if source.parent.name == "checkpoints" else ""
        label = slug(f"{name} {source.name}")[:80]
        self.folder = keep / f"{label}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"
        self._codec = codec
        self._stems = Counter(_stem(item.name).casefold() for item in items)

    def of(self, item: Item) -> Kept:
        """Return an item's two paths. It keeps its own ending if only that sets it apart."""
        stem = _stem(item.name)
        stem = item.name if self._stems[stem.casefold()] > 1 else stem
        endings = getattr(self._codec, "bitstream_suffix", SUFFIX), self._codec.medium.suffix
        return Kept(*(self.folder / f"{stem}{ending}" for ending in endings))

    def has(self, item: Item) -> bool:
        kept = self.of(item)
        return kept.decoded.is_file() and (kept.bitstream.is_file() or not self._codec.writes_bytes)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
