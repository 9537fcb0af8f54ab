"""Codes images with outside programs, which read and write files in a temporary folder."""

import hashlib
import os
import re
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Encoded
from compressai_runner.codecs.standard.base import StandardCodec
from compressai_runner.codecs.standard.planes import StillColour
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.media.clips.writing import clip_writer
from compressai_runner.media.images.reading import read_image
from compressai_runner.media.images.writing import write_image
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.outputs import Output

PLACEHOLDER = re.compile(r"\{(\w+)\}")

# The width and height, put before a bitstream whose decoded file would not state them.
_HEADER = struct.Struct(">HH")
_LAST_CHARACTERS = 600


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

    def file(self, stem: str, width: int, height: int) -> str:
        """Return a name for such a file. That of a `.yuv` states its format, for our reader."""
        if self.format == "yuv":
            return f"{stem}_{width}x{height}_{self.subsampling}_{self.depth}bit.yuv"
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
        if self.format == "yuv":
            size, wanted = path.stat().st_size, self.colour(width, height).form.frame_bytes
            if size != wanted:
                raise InputError(f"it has {size:,} bytes, and {width}x{height} takes {wanted:,}")
        clip = open_clip(path, path.name)
        colour = self.colour(clip.width, clip.height)
        if clip.length != 1 or str(clip.form) != str(colour.form):
            raise InputError(f"it has {clip.length} frames of {clip.form}")
        return colour.pixels_of(next(clip.frames()))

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
    ) -> None:
        self.name = self.found_title = title
        self.setting = setting
        self.encoding, self.decoding = commands
        self.raw = raw
        self._bitstream = f"bitstream{suffix}"
        asked = {name for word in self.decoding for name in PLACEHOLDER.findall(word)}
        self._has_header = raw.format == "yuv" or bool(asked & {"width", "height"})
        self.bitstream_suffix = ".bin" if self._has_header else suffix
        self._digest = _digest([*self.encoding, *self.decoding, repr(raw), suffix])

    def encode(self, pixels: Tensor) -> Encoded:
        _, height, width = pixels.shape
        with tempfile.TemporaryDirectory() as folder:
            image = Path(folder, self.raw.file("input", width, height))
            self.raw.write(image, pixels)
            coded = Path(folder, self._bitstream)
            files = {"input": image, "bitstream": coded}
            _run(self.encoding, coded, setting=self.setting, width=width, height=height, **files)
            data = coded.read_bytes()
        header = _HEADER.pack(width, height) if self._has_header else b""
        return Encoded(header + data, len(data))

    def decode(self, data: bytes) -> Tensor:
        width, height = _HEADER.unpack_from(data) if self._has_header else (0, 0)
        with tempfile.TemporaryDirectory() as folder:
            coded = Path(folder, self._bitstream)
            coded.write_bytes(data[_HEADER.size :] if self._has_header else data)
            image = Path(folder, self.raw.file("output", width, height))
            _run(self.decoding, image, bitstream=coded, output=image, width=width, height=height)
            try:
                return self.raw.read(image, width, height)
            except InputError as error:
                cause = str(error).replace(f"{folder}/", "").partition(". ")[0].rstrip(".")
                raise RunError(
                    f"{self.decoding[0]} did not write one image as {self.raw}: {cause}. "
                    "Make the decoder write the format that the encoder reads."
                ) from None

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


def _run(command: Sequence[str], result: Path, **values: Any) -> None:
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
