"""Reads a raw video's format from a `.yuv` file's name or a `.y4m` file's header."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Literal, TypeVar

from compressai_runner.config.schema import Word
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import SOFTWARE
from compressai_runner.support.ycbcr import MATRICES

ColourRange = Annotated[Literal["full", "limited"], Word]

#: The luma samples that share a chroma sample, down and across. 4:0:0 has no chroma.
CHROMA_STEPS = {"420": (2, 2), "422": (1, 2), "444": (1, 1), "400": (1, 1)}
DEPTHS = (8, 10, 12)
MAX_SIDE = 16384
OUR_TAG = f"XSOFTWARE={SOFTWARE}"

_RENAME = "Name it like Beauty_1920x1080_120fps_420_8bit.yuv, or convert it to .y4m"
_RANGE_TAGS: dict[str, ColourRange] = {"XCOLORRANGE=FULL": "full", "XCOLORRANGE=LIMITED": "limited"}
# Our own, since .y4m has no tag for it. Other programs pass over it.
_MATRIX_TAGS = {f"XMATRIX={matrix.upper()}": matrix for matrix in MATRICES}
_SIZES = {"qcif": (176, 144), "cif": (352, 288), "4cif": (704, 576)}
# 480p and 576p come in several widths.
_LINES = {"720": (1280, 720), "1080": (1920, 1080), "2160": (3840, 2160)}
_NTSC = {"23.976": 24000, "23.98": 24000, "29.97": 30000, "59.94": 60000}
_NUMBER = r"\d{1,3}(?:\.\d{1,3})?"
_CHROMA = r"(?:yuv|p|i|y)?(420|422|444)p?(?:(\d\d?)(?:le)?)?"
_OTHER_LAYOUTS = r"nv\d\d|yv\d\d|uyvy\d*|yuy2|yuyv\d*|p010(le)?|(yuv|p)?400|gray\d*|.*\dbe"
_RGB = r"(rgb|bgr|gbr)[ap]?\d*(le)?"

T = TypeVar("T")


@dataclass(frozen=True)
class ClipFormat:
    """Holds the size, chroma format, bit depth and frame rate of a planar YUV clip.

    Samples of over 8 bits take two bytes, the low one first.
    """

    width: int
    height: int
    chroma: str
    depth: int
    rate: Fraction | None = None
    #: Whether the planes stand for 8-bit RGB frames, which 10-bit 4:4:4 holds without loss.
    is_from_rgb: bool = False
    #: The colour range and the matrix that its file states, if any.
    stated_range: ColourRange | None = None
    stated_matrix: str | None = None
    #: Its `.y4m` header's words other than the size and the rate, such as `It` and `A16:11`.
    tags: tuple[str, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if not (min(self.width, self.height) > 0 and max(self.width, self.height) <= MAX_SIDE):
            raise InputError(f"its sides must be from 1 to {MAX_SIDE}, not {self}")
        if self.depth not in DEPTHS:
            raise InputError(f"it has {self.depth} bits. Convert it to 8, 10 or 12")

    def __str__(self) -> str:
        return f"{self.width}x{self.height}, {':'.join(self.chroma)}, {self.depth} bit"

    @property
    def peak(self) -> int:
        return 2**self.depth - 1

    @property
    def dtype(self) -> str:
        return "u1" if self.depth == 8 else "<u2"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The (rows, columns) of the Y, U and V planes, or of Y alone."""
        if self.chroma == "400":
            return [(self.height, self.width)]
        down, across = CHROMA_STEPS[self.chroma]
        chroma = -(-self.height // down), -(-self.width // across)
        return [(self.height, self.width), chroma, chroma]

    @property
    def frame_bytes(self) -> int:
        return sum(map(math.prod, self.shapes)) * (2 if self.depth > 8 else 1)


def form_in_name(
    stem: str, size: tuple[int, int] | None = None
) -> tuple[ClipFormat, tuple[str, ...]]:
    """Parse a clip's format from its file's name, and return it with notes on what was assumed.

    The default is 8-bit 4:2:0, since the names in JVET's test sets give only what differs from it.
    A `size` comes before the name's.
    """
    text = re.sub(r"(?<![a-z0-9])(\d\d?b(?:its?)?)(?=4\d\d)", r"\1_", stem.lower())  # 8b444
    words = re.findall(r"[a-z0-9]+", text)
    if odd := [word for word in words if re.fullmatch(_OTHER_LAYOUTS, word)]:
        raise InputError(f"its name says {odd[0]}. Convert it to planar 4:2:0, 4:2:2 or 4:4:4")
    sizes = [(int(w), int(h)) for w, h in re.findall(r"(?<!\d)(\d{1,6})x(\d{1,6})(?!\d)", text)]
    sizes = sizes or [_SIZES[word] for word in words if word in _SIZES]
    if not sizes:
        text = re.sub(rf"(?<![\dx])({'|'.join(_LINES)})p(?![a-z])[_-]?", _as_size, text)
        sizes = [size for size in _LINES.values() if "{}x{}_".format(*size) in text]
    size = size or _one(sizes, "size")
    if size is None:
        raise InputError(f"its name gives no size. {_RENAME}")
    layouts = [found for word in words if (found := re.fullmatch(_CHROMA, word))]
    chroma = _one([found[1] for found in layouts], "chroma format")
    if chroma in (None, "444") and any(re.fullmatch(_RGB, word) for word in words):
        raise InputError(
            "its name says RGB. Save its frames as numbered PNGs, or convert it to YUV"
        )
    depths = re.findall(r"(?<![a-z0-9])(\d\d?)[-_]?(?:bits?|b|le)(?![a-z0-9])", text)
    depth = _one([int(n) for n in (*depths, *(found[2] for found in layouts)) if n], "bit depth")
    assumed = {
        "chroma format, so it is read as 4:2:0": chroma,
        "depth, so it is read as 8 bit": depth,
    }
    notes = tuple(f"the name gives no {what}" for what, given in assumed.items() if given is None)
    form = ClipFormat(*size, chroma or "420", 8 if depth is None else depth, rate_in_name(text))
    return form, notes


def rate_in_name(stem: str) -> Fraction | None:
    """Return the frame rate in a name: `30fps`, or the number after the size."""
    text = stem.lower()
    rates = re.findall(rf"(?<![\d.])({_NUMBER})[-_]?(?:fps|hz)", text)
    bare = re.findall(rf"\dx\d+[_p@]({_NUMBER})(?![a-z0-9.]|[-_](?:bit|frames))", text)
    # `60p` is a rate, but `240p` and up are heights.
    bare += [n for n in re.findall(rf"\dx\d+_({_NUMBER})p(?![a-z0-9])", text) if float(n) <= 120]
    return _one([_rate(n) for n in rates or bare if n not in CHROMA_STEPS], "frame rate") or None


def _as_size(lines: re.Match[str]) -> str:
    return "{}x{}_".format(*_LINES[lines[1]])


def form_in_header(line: bytes) -> ClipFormat:
    """Parse a clip's format from its `.y4m` header."""
    magic, *words = [word.decode("latin-1") for word in line.split()] or [""]
    tags = {word[0]: word[1:] for word in words}
    layout = re.fullmatch(
        r"(420|422|444|mono)(?:jpeg|mpeg2|paldv|p?(\d\d?))?", tags.get("C", "420")
    )
    try:
        if magic != "YUV4MPEG2" or not line.endswith(b"\n"):
            raise ValueError
        size = int(tags["W"]), int(tags["H"])
        frames, seconds = map(int, tags.get("F", "0:0").split(":"))  # 0:0 means unknown
    except (KeyError, ValueError):
        raise InputError("it has no valid YUV4MPEG2 header. If it is raw, call it .yuv") from None
    if layout is None:
        raise InputError(f"it is C{tags['C']:.20}. Convert it to 4:2:0, 4:2:2, 4:4:4 or mono")
    rate = Fraction(frames, seconds) if min(frames, seconds) > 0 else None
    stated = next((_RANGE_TAGS[word] for word in words if word in _RANGE_TAGS), None)
    kept = tuple(word for word in words if word[0] not in "WHF" and word != OUR_TAG)
    matrix = next((_MATRIX_TAGS[word] for word in words if word in _MATRIX_TAGS), None)
    planes = layout[1].replace("mono", "400"), int(layout[2] or 8)
    return ClipFormat(*size, *planes, rate, stated_range=stated, stated_matrix=matrix, tags=kept)


def layout_tag(form: ClipFormat) -> str:
    """Return the word of a `.y4m` header that gives the chroma format and the depth."""
    if form.chroma == "400":
        return f"Cmono{form.depth}" if form.depth > 8 else "Cmono"
    return f"C{form.chroma}p{form.depth}" if form.depth > 8 else f"C{form.chroma}"


def header_of(form: ClipFormat) -> bytes:
    """Return a clip's `.y4m` header, without the line's end."""
    frames, seconds = form.rate.as_integer_ratio() if form.rate else (0, 0)
    tags = [*form.tags] or ["Ip", layout_tag(form)]
    if form.stated_range and not _RANGE_TAGS.keys() & tags:
        tags.append(f"XCOLORRANGE={form.stated_range.upper()}")
    if form.stated_matrix and not _MATRIX_TAGS.keys() & tags:
        tags.append(f"XMATRIX={form.stated_matrix.upper()}")
    line = f"YUV4MPEG2 W{form.width} H{form.height} F{frames}:{seconds} {' '.join(tags)}"
    return line.encode("latin-1")


def _one(values: Iterable[T], what: str) -> T | None:
    if len(distinct := list(dict.fromkeys(values))) > 1:
        raise InputError(f"its name gives more than one {what}. {_RENAME}")
    return distinct[0] if distinct else None


def _rate(text: str) -> Fraction:
    return Fraction(_NTSC[text], 1001) if text in _NTSC else Fraction(text)
