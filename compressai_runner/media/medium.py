"""A medium: the kind of thing that is compressed, with the format of its samples.

All that differs between images and clips is a method here, so that the scorer, the runner and the
report need not ask which they have. `kinds.py` finds the medium of a result.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from compressai_runner.curves.result.result import Row
from compressai_runner.media.folders import Listing
from compressai_runner.media.item import Item, Picture
from compressai_runner.media.samples import RGB8, SampleFormat
from compressai_runner.support.stopwatch import Stopwatch


class ClipMetric(NamedTuple):
    """A metric that sees all of a clip's planes before it scores any frame, as VMAF does.

    `start` takes the clip's format, and gives a context with `add(original, decoded)` for each
    frame, and `finish()`, which returns the frames' scores.
    """

    start: Callable[[Any], AbstractContextManager[Any]]


#: By name, functions that measure a decoded image against its original, and any ClipMetric.
MetricFunctions = Mapping[str, Any]


class Scored(NamedTuple):
    """Holds an item's row in the result, and the decoded version of its `Medium.show` picture."""

    row: Row
    decoded: Tensor


class Kept(NamedTuple):
    """Holds the paths at which an item's bitstream and its decoded version are to be saved."""

    bitstream: Path
    decoded: Path


@dataclass(frozen=True)
class Medium:
    """The base of ImageMedium and ClipMedium. Each codec, task and loader has one as `medium`."""

    #: The format of the samples that a model takes and gives, before they are scaled to floats.
    samples: SampleFormat = RGB8

    #: What messages call one item and the medium, such as `clip` and `video`.
    noun: ClassVar[str]
    kind: ClassVar[str]
    #: What sides are padded to a multiple of, unless a task says otherwise.
    pad_multiple: ClassVar[int]
    #: The standard codecs that a run or a study measures without being asked.
    references: ClassVar[tuple[str, ...]]
    #: A run's rate-distortion plot reaches at least this rate.
    usual_bpp: ClassVar[float]
    #: Whether an item is coded and scored piece by piece, and never held whole.
    is_streamed: ClassVar[bool]
    #: The ending of the lossless file in which a decoded item is kept.
    suffix: ClassVar[str]

    @property
    def options(self) -> dict[str, Any]:
        """The settings that change how items are coded and scored, such as a number of frames."""
        raise NotImplementedError

    def changed(self, **options: Any) -> "Medium":
        """Return a copy of this medium with these options changed. None leaves one as it is."""
        raise NotImplementedError

    def find(self, path: str) -> Listing:
        """List the files to score in a folder, or the one file that `path` is."""
        raise NotImplementedError

    def listed(self, path: str) -> Mapping[str, Row]:
        """Return what `path` says of each item beside its name, if it is a list that says more."""
        return {}

    def open(self, path: Path, name: str, listed: Row | None = None) -> Item:
        """Read a file once, to check it and learn its size, without keeping its samples."""
        raise NotImplementedError

    def check_size(self, codec: Any, item: Any) -> None:
        """Raise InputError if the codec cannot take an item of this size."""
        codec.check_size(item.width, item.height)

    def subject(self, item: Any) -> str:
        """Return what `subject_of` will give for this item's row."""
        return item.digest

    def score(
        self, codec: Any, item: Any, metrics: MetricFunctions, warm_up: bool, keep: Kept | None
    ) -> Scored:
        """Code the item to bytes, decode those, and measure. `warm_up` adds an untimed pass."""
        raise NotImplementedError

    def show(self, item: Any) -> Picture:
        """Return the picture that stands for an item, in this medium's samples."""
        raise NotImplementedError

    def visible(self, pixels: Tensor, original: Tensor) -> Tensor:
        """Return a version of `show`'s picture, or that picture itself, as 8-bit RGB."""
        return pixels

    @property
    def picture_note(self) -> str:
        """What `visible` does to a picture, for its caption. It is empty if that is nothing."""
        return ""

    def excerpt(self, rows: Sequence[Row]) -> tuple["Medium", str]:
        """Return a medium that codes just enough of a scored item to show it, and a caption."""
        return self, ""

    def shown_scores(self, row: Row) -> Row:
        """Return the part of a row that describes the picture which `show` gives."""
        return row

    def protocol(self, rows: Sequence[Row] = ()) -> dict[str, Any]:
        """Return the rules by which these rows were measured, for the result file."""
        raise NotImplementedError

    def problems(self, rows: Sequence[Row]) -> list[str]:
        """Return warnings about the means of these rows."""
        return []


def subject_of(row: Row) -> str:
    """Return all that a row depends on in its item: the samples, and their stated colours."""
    return " ".join(filter(None, map(row.get, ("digest", "stated_range", "stated_matrix"))))


def rate_columns(total: int, payload: int, pixels: int) -> Row:
    """Return the columns of a row that state the size of an item's bytes."""
    sizes = {"bytes": total, "header_bytes": total - payload, "payload_bytes": payload}
    return sizes | {"bpp": 8 * total / pixels, "bpp-payload": 8 * payload / pixels}


class RoundTrip:
    """Codes an image or a frame, and decodes it from nothing but its bytes, timing both."""

    def __init__(
        self, codec: Any, encode: Callable[..., Any], decode: Callable[[bytes], Any], original: Any
    ) -> None:
        start = _coding_clock(codec)
        self.encoded = encoded = encode(original)
        middle = _coding_clock(codec)
        self.data: bytes = encoded if isinstance(encoded, bytes) else encoded.data
        self.decoded = decode(self.data)
        end = _coding_clock(codec)
        self.times = {"encoding_time": middle - start, "decoding_time": end - middle}
        payload = getattr(encoded, "payload_bytes", None)
        self.payload_bytes: int = len(self.data) if payload is None else payload


def _coding_clock(codec: Any) -> float:
    """Read a clock that stands still during a codec's `checks`, which are not its model's work."""
    checks = getattr(codec, "checks", None)
    return time.perf_counter() - (checks.seconds if isinstance(checks, Stopwatch) else 0)


def tally(conversions: Iterable[tuple[str, ...]], noun: str) -> list[str]:
    """Count the conversions that reading a set made, and return a line of text for each kind."""
    counts = Counter(change for changes in conversions for change in changes)
    return [f"{count:,} of the {noun}: {change}" for change, count in counts.items()]
