"""Codes images with outside programs, which read and write files in a temporary folder."""

import contextlib
import hashlib
import math
import os
import re
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Encoded
from compressai_runner.codecs.standard.base import StandardCodec
from compressai_runner.codecs.standard.planes import StillColour
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import Clip, open_clip
from compressai_runner.media.clips.writing import clip_writer
from compressai_runner.media.images.reading import read_image
from compressai_runner.media.images.writing import write_image
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.outputs import Output

PLACEHOLDER = re.compile(r"\{(\w+)\}")

# The width and height, put before a bitstream whose decoded file would not state them.
_HEADER = struct.Struct(">HH")
_LAST_CHARACTERS = 600
_OF_AN_IMAGE = {"frames": 1, "intra_period": 1, "fps": 1}


@dataclass(frozen=True)
class RawFormat:
    """Describes the files that an encoder reads and its decoder writes.

    `format` is `png`, `ppm`, `y4m` or `yuv`. The rest describes the planes of the last two.
    """

    format: str
    subsampling: str = "444"
    depth: int = 8
    matrix: str = "bt709"
    colour_range: str = "full"

    @property
    def is_rgb(self) -> bool:
        return self.format in ("png", "ppm")

    def __str__(self) -> str:
        planes = f"{':'.join(self.subsampling)}, {self.depth} bit"
        return self.format if self.is_rgb else f"{self.format}, {planes}"

    def file(self, stem: str, width: int, height: int, subsampling: str, depth: int) -> str:
        """Return a name for such a file. That of a `.yuv` states its format, for our reader."""
        if self.format == "yuv":
            return f"{stem}_{width}x{height}_{subsampling}_{depth}bit.yuv"
        return f"{stem}.{self.format}"

    def write(self, path: Path, pixels: Tensor) -> None:
        if self.is_rgb:
            write_image(path, pixels)
            return
        colour = self.colour(pixels.shape[2], pixels.shape[1])
        with clip_writer(Output(path, force=True), colour.form) as write:
            write(colour.planes_of(pixels))

    def read(self, path: Path, width: int, height: int) -> Tensor:
        """Read a decoded file, and raise InputError unless it is one image in this format."""
        if self.is_rgb:
            return read_image(path).pixels
        form = self.colour(width or 1, height or 1).form  # a `.y4m` tells its own size
        clip = read_raw(path, form, 1, any_size=not width)
        return self.colour(clip.width, clip.height).pixels_of(next(clip.frames()))

    def colour(self, width: int, height: int) -> StillColour:
        """Return the converter for images of this size. Raise InputError if that is too large."""
        form = ClipFormat(width, height, self.subsampling, self.depth, Fraction(1))
        return StillColour(form, self.matrix, self.colour_range == "limited")


class OutsideCodec(StandardCodec):
    """Runs one command to encode an image and another to decode it, each in a new folder.

    The commands are lists of arguments with placeholders, and never pass through a shell.

    Args:
        title: The curve's name.
        setting: What `{setting}` stands for.
        commands: The encoder's and the decoder's. Each starts with its program's full path.
        raw: The format of `{input}` and `{output}`.
        suffix: The ending of `{bitstream}`, by which some programs choose a format.
        fixed: Those of `subsampling` and `depth` that a clip must have as `raw` does.
    """

    max_side = 2**16 - 1
    worker_memory = 1000  # a guess on the safe side, since the programs are not known

    def __init__(
        self,
        title: str,
        setting: float,
        commands: tuple[Sequence[str], Sequence[str]],
        raw: RawFormat,
        suffix: str = ".bin",
        fixed: Collection[str] = (),
    ) -> None:
        self.name = self.found_title = title
        self.setting = setting
        self.encoding, self.decoding = commands
        self.raw, self.suffix, self.fixed = raw, suffix, fixed
        self.bitstream_name = f"bitstream{suffix}"
        asked = placeholders_in(self.decoding)
        self._has_header = raw.format == "yuv" or bool(asked & {"width", "height"})
        self.bitstream_suffix = ".bin" if self._has_header else suffix
        self._digest = _digest([*self.encoding, *self.decoding, repr(raw), suffix])

    def encode(self, pixels: Tensor) -> Encoded:
        _, height, width = pixels.shape
        with tempfile.TemporaryDirectory() as folder:
            image = Path(folder, self.raw.file("input", **self._sizes(width, height)))
            self.raw.write(image, pixels)
            coded = Path(folder, self.bitstream_name)
            values = _OF_AN_IMAGE | self._sizes(width, height) | {"setting": self.setting}
            run(self.encoding, coded, input=image, bitstream=coded, **values)
            data = coded.read_bytes()
        header = _HEADER.pack(width, height) if self._has_header else b""
        return Encoded(header + data, len(data))

    def decode(self, data: bytes) -> Tensor:
        width, height = _HEADER.unpack_from(data) if self._has_header else (0, 0)
        with tempfile.TemporaryDirectory() as folder:
            coded = Path(folder, self.bitstream_name)
            coded.write_bytes(data[_HEADER.size :] if self._has_header else data)
            image = Path(folder, self.raw.file("output", **self._sizes(width, height)))
            run(self.decoding, image, bitstream=coded, output=image, **self._sizes(width, height))
            with self.reading(image, f"one image as {self.raw}"):
                return self.raw.read(image, width, height)

    def _sizes(self, width: int, height: int) -> dict[str, Any]:
        planes = {"subsampling": self.raw.subsampling, "depth": self.raw.depth}
        return {"width": width, "height": height, **planes}

    @contextlib.contextmanager
    def reading(self, output: Path, wanted: str) -> Iterator[None]:
        """Blame the decoder if its output cannot be read as what is `wanted`."""
        try:
            yield
        except InputError as error:
            cause = str(error).replace(f"{output.parent}/", "").partition(". ")[0].rstrip(".")
            raise RunError(
                f"{self.decoding[0]} did not write {wanted}: {cause}. "
                "Make the decoder write the format that the encoder reads."
            ) from None

    def for_clips(self) -> "OutsideCodec":
        """Return the codec whose commands are those for clips."""
        if self.raw.is_rgb:
            raise InputError(
                f"{self.name} reads {self.raw.format}. Clips need `format: y4m` or yuv."
            )
        return self

    def check_clip(self, form: ClipFormat, intra_period: int) -> None:
        """Raise InputError if the commands cannot code a clip of this format, at this period."""
        if form.chroma == "400" and self.raw.format == "yuv":
            raise InputError(f"it is monochrome, which {self.name} is not given as a .yuv file.")
        for key, own in (("subsampling", form.chroma), ("depth", form.depth)):
            if key in self.fixed and (stated := getattr(self.raw, key)) != own:
                raise InputError(
                    f"it is {form}, and {self.name} is set to the {key} {stated}. Set that to "
                    f"{own}, or use {{{key}}} in a template's commands."
                )
        if intra_period and "intra_period" not in placeholders_in(self.encoding):
            raise InputError(f"the encoder of {self.name} does not use {{intra_period}}. Add it.")

    def values(self, form: ClipFormat, frames: int, intra_period: int) -> dict[str, Any]:
        """Return what the encoder's placeholders stand for with a clip, other than files."""
        # Programs disagree on the number that means never.
        clip = {"frames": frames, "intra_period": intra_period or frames}
        return values_for(form) | clip | {"fps": math.ceil(form.rate or 1), "setting": self.setting}

    def describe(self) -> dict[str, Any]:
        commands = {"encode": [*self.encoding], "decode": [*self.decoding]}
        raw = {"format": self.raw.format} if self.raw.is_rgb else asdict(self.raw)
        own = {"codec": "outside", "setting": self.setting, **commands, **raw}
        return own | {"digest": self._digest}

    def check_size(self, width: int, height: int) -> None:
        if not self.raw.is_rgb:
            self.raw.colour(width, height)
        elif self._has_header and max(width, height) > self.max_side:
            raise InputError(f"{self.name} takes no side over {self.max_side} pixels.")


def placeholders_in(command: Sequence[str]) -> set[str]:
    return {name for word in command for name in PLACEHOLDER.findall(word)}


def values_for(form: ClipFormat) -> dict[str, Any]:
    """Return what the placeholders that describe a clip's planes stand for."""
    return {
        "width": form.width,
        "height": form.height,
        "subsampling": form.chroma,
        "depth": form.depth,
    }


def read_raw(path: Path, form: ClipFormat, length: int, any_size: bool = False) -> Clip:
    """Open a decoder's `.yuv` or `.y4m`, and raise InputError unless it is such a clip."""
    size, wanted = path.stat().st_size, length * form.frame_bytes
    if path.suffix == ".yuv" and size != wanted:
        raise InputError(f"it has {size:,} bytes, and {form.width}x{form.height} takes {wanted:,}")
    clip = open_clip(path, path.name)
    expected = replace(form, width=clip.width, height=clip.height) if any_size else form
    if clip.length != length or str(clip.form) != str(expected):
        raise InputError(f"it has {clip.length} frames of {clip.form}")
    return clip


def run(command: Sequence[str], result: Path, **values: Any) -> None:
    """Run a command in the folder of the file that it must write. Raise RunError if it fails."""

    def value(found: re.Match[str]) -> str:
        return str(values.get(found[1], found[0]))  # a folder's own name may have braces

    arguments = [command[0], *(PLACEHOLDER.sub(value, word) for word in command[1:])]
    try:
        ended = subprocess.run(
            arguments,
            cwd=result.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    except OSError as error:
        raise RunError(f"{command[0]} cannot be run: {error.strerror}.") from None
    if (status := ended.returncode) or not (result.is_file() and result.stat().st_size):
        fault = f"ended with status {status}" if status else f"wrote nothing to {result.name}"
        said = ended.stdout.decode(errors="replace").strip()[-_LAST_CHARACTERS:]
        message = f"{Path(command[0]).name} {fault}. Check its command: {shlex.join(arguments)}"
        raise RunError(f"{message}\nIts last output:\n{said}" if said else message)


def _digest(words: Sequence[str]) -> str:
    """Hash the commands, with each file that they name by its full path, such as a program."""
    content = hashlib.sha256(repr(words).encode())
    for word in words:
        for path in (word, word.partition("=")[2]):
            if os.path.isabs(path) and os.path.isfile(path) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    while block := file.read(2**20):
                        content.update(block)
    return content.hexdigest()[:16]
