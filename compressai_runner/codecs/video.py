"""The base class of video codecs, which code a clip one packet at a time."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, Protocol

from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.medium import CLIPS, ClipMedium
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.clips.schedule import Group, Schedule
from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class Packet(Encoded):
    """Holds the bytes of a group of frames, and whether it is an intra frame, if that is known."""

    intra: bool | None = False


class Encoder(Protocol):
    def __call__(self, frames: Iterable[Planes], group: Group) -> Packet:
        """Encode a clip's next group. The encoder keeps its own state between calls."""


class Decoder(Protocol):
    def __call__(self, data: bytes, group: Group) -> Iterable[Planes | Tensor]:
        """Decode the next packet, to planes or to RGB from 0 to 1, whichever the codec works in."""


#: Gives a function that adds a packet to a file, and completes the file when its block ends.
FileWriter = contextlib.AbstractContextManager[Callable[[bytes], Any]]


class VideoCodec(Codec):
    """Codes a clip in low delay: a group's packet depends on no later frame."""

    medium: ClipMedium = CLIPS
    #: The inter frames that share a packet.
    frames_per_call = 1
    #: Whether a packet is a whole clip, whose frames must not all be in memory at once.
    codes_whole_clips = False

    def schedule(self, length: int) -> Schedule:
        """Return the groups in which it codes a clip of so many frames."""
        periods = self.medium.settings.intra_period, self.medium.settings.reset_period
        return Schedule(length, self.frames_per_call, *periods)

    def encoder(self, form: ClipFormat) -> Encoder:
        """Return a new function that encodes the frames of one clip, given in order."""
        raise NotImplementedError

    def decoder(self, form: ClipFormat) -> Decoder:
        """Return a new function that decodes the packets of one clip, given in order."""
        raise NotImplementedError

    def file_writer(self, file: IO[bytes], form: ClipFormat, length: int) -> FileWriter:
        """Give a function that adds a packet to a clip's coded file. By default they are joined."""
        return contextlib.nullcontext(file.write)

    def check_form(self, form: ClipFormat) -> None:
        """Raise InputError if a clip of this format cannot be coded on this machine."""
        self.check_size(form.width, form.height)

    def encode(self, pixels: Tensor) -> Encoded:
        raise InputError("a video codec takes clips, and no images.")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"video": self.medium.settings.recorded()}
