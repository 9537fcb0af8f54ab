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

from compressai_runner.codecs.codec import Codec, Encoded, only_photos
from compressai_runner.codecs.standard.planes import StillColour
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import open_clip
from compressai_runner.media.clips.writing import clip_writer
from compressai_runner.media.images.reading import read_image
from compressai_runner.media.images.writing import write_image
from compressai_runner.media.samples import SampleFormat
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.outputs import Output

PLACEHOLDER = re.compile(r"\{(\w+)\}")

# The width and height, put before a bitstream whose decoded file would not state them.
_HEADER = struct.Struct(">HH")
_MAX_SIDE = 2**16 - 1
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

    def file(self, stem: str, width: int, height: int) -> str:
        """Return a name for such a file. That of a `.yuv` states its format, for our reader."""
        form = f"_{width}x{height}_{self.subsampling}_{self.depth}bit" * (self.format == "yuv")
        return f"{stem}{form}.{self.format}"

    def write(self, path: Path, pixels: Tensor) -> None:
        if self.is_rgb:
            write_image(path, pixels)
            return
        colour = self._colour(pixels.shape[2], pixels.shape[1])
        with clip_writer(Output(path, force=True), colour.form) as write:
            write(colour.planes_of(pixels))

    def read(self, path: Path) -> Tensor:
        """Read a decoded file, and raise InputError unless it is one image in this format."""
        if self.is_rgb:
            return read_image(path).pixels
        clip = open_clip(path, path.name)
        colour = self._colour(clip.width, clip.height)
        if clip.length != 1 or str(clip.form) != str(colour.form):
            raise InputError(f"it has {clip.length} frames of {clip.form}")
        return colour.pixels_of(next(clip.frames()))

    def size_of(self, width: int, height: int) -> int:
        """Return the bytes of a `.yuv` file with one image."""
        return self._colour(width, height).form.frame_bytes

    def _colour(self, width: int, height: int) -> StillColour:
        form = ClipFormat(width, height, self.subsampling, self.depth, Fraction(1))
        return StillColour(form, self.matrix, self.colour_range == "limited")


class OutsideCodec(Codec):
    """Runs one command to encode an image and another to decode it, each in a new folder.

    The commands are lists of arguments with placeholders, and never pass through a shell.

    Args:
        title: The curve's name.
        setting: What `{setting}` stands for.
        commands: The encoder's and the decoder's. Each starts with its program's full path.
        raw: The format of `{input}` and `{output}`.
        suffix: The ending of `{bitstream}`, by which some programs choose a format.
    """

    worker_memory: int = 1000  # a guess on the safe side, since the programs are not known

    def __init__(
        self,
        title: str,
        setting: float,
        commands: tuple[Sequence[str], Sequence[str]],
        raw: RawFormat,
        suffix: str = ".bin",
    ) -> None:
        self.found_title = title
        self.setting = setting
        self.encoding, self.decoding = commands
        self.raw = raw
        self._bitstream = f"bitstream{suffix}"
        asked = {name for word in self.decoding for name in PLACEHOLDER.findall(word)}
        self._has_header = raw.format == "yuv" or bool(asked & {"width", "height"})
        self.bitstream_suffix = ".bin" if self._has_header else suffix
        self._digest = _digest([*self.encoding, *self.decoding, str(raw), suffix])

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
            coded.write_bytes(data[_HEADER.size * self._has_header :])
            image = Path(folder, self.raw.file("output", width, height))
            _run(self.decoding, image, bitstream=coded, output=image, width=width, height=height)
            try:
                return self._decoded(image, width, height)
            except InputError as error:
                cause = str(error).replace(f"{folder}/", "").partition(". ")[0].rstrip(".")
                raise RunError(
                    f"{self.decoding[0]} did not write one image as {self._format}: {cause}. "
                    "Make the decoder write the format that the encoder reads."
                ) from None

    def _check_samples(self, samples: SampleFormat) -> None:
        only_photos(self.found_title, samples)

    def describe(self) -> dict[str, Any]:
        commands = {"encode": [*self.encoding], "decode": [*self.decoding]}
        raw = {"format": self.raw.format} if self.raw.is_rgb else asdict(self.raw)
        own = {"codec": "outside", "setting": self.setting, **commands, **raw}
        return own | {"digest": self._digest}

    def identity(self) -> str:
        return str(self.describe())

    def check_size(self, width: int, height: int) -> None:
        if not self.raw.is_rgb:
            self.raw.size_of(width, height)  # which checks the sides
        elif self._has_header and max(width, height) > _MAX_SIDE:
            raise InputError(f"{self.found_title} takes no side over {_MAX_SIDE} pixels.")

    def _decoded(self, image: Path, width: int, height: int) -> Tensor:
        if self.raw.format == "yuv":
            size, wanted = image.stat().st_size, self.raw.size_of(width, height)
            if size != wanted:
                raise InputError(f"it has {size:,} bytes, and {width}x{height} takes {wanted:,}")
        return self.raw.read(image)

    @property
    def _format(self) -> str:
        planes = f", {':'.join(self.raw.subsampling)}, {self.raw.depth} bit"
        return self.raw.format + planes * (not self.raw.is_rgb)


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
        raise RunError(
            f"{Path(command[0]).name} {fault}. Check its command: {shlex.join(arguments)}"
            + f"\nIts last output:\n{said}" * bool(said)
        )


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
