"""The base class of video codecs, which code a clip one frame at a time."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.medium import CLIPS, ClipMedium
from compressai_runner.media.clips.reading import Planes
from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class Packet(Encoded):
    """Holds one frame's bytes, and whether it is an intra frame."""

    intra: bool = False


#: Encodes a clip's next frame. It keeps its own reference frames between calls.
Encoder = Callable[[Planes], Packet]
#: Decodes the next packet likewise, to planes or to RGB from 0 to 1, whichever the codec works in.
Decoder = Callable[[bytes], Planes | Tensor]
#: Gives a function that adds a packet to a file, and completes the file when its block ends.
FileWriter = contextlib.AbstractContextManager[Callable[[bytes], Any]]


class VideoCodec(Codec):
    """Codes a clip frame by frame, in low delay: a frame's packet depends on no later frame."""

    medium: ClipMedium = CLIPS

    def encoder(self, form: ClipFormat) -> Encoder:
        """Return a new function that encodes the frames of one clip, given in order."""
        raise NotImplementedError

    def decoder(self, form: ClipFormat) -> Decoder:
        """Return a new function that decodes the packets of one clip, given in order."""
        raise NotImplementedError

    def file_writer(self, file: IO[bytes], form: ClipFormat) -> FileWriter:
        """Give a function that adds a packet to a clip's coded file. By default they are joined."""
        return contextlib.nullcontext(file.write)

    def check_form(self, form: ClipFormat) -> None:
        """Raise InputError if a clip of this format cannot be coded on this machine."""
        self.check_size(form.width, form.height)

    def encode(self, pixels: Tensor) -> Encoded:
        raise InputError("a video codec takes clips, as .yuv or .y4m, and no images.")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"video": self.medium.options}
