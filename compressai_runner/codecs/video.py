"""The interface of a video codec: frames to packets and back, one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.medium import CLIPS, ClipMedium
from compressai_runner.media.clips.reading import Planes
from compressai_runner.support.errors import InputError


@dataclass(frozen=True)
class Packet(Encoded):
    """One frame's bytes."""

    intra: bool = False


#: Each is given a clip's frames or packets in order, and keeps its own references.
Encoder = Callable[[Planes], Packet]
#: It gives planes, or RGB from 0 to 1: whichever the codec works in.
Decoder = Callable[[bytes], Planes | Tensor]


class VideoCodec(Codec):
    """Low delay: a frame's packet depends on no later frame."""

    medium: ClipMedium = CLIPS

    def encoder(self, form: ClipFormat) -> Encoder:
        raise NotImplementedError

    def decoder(self, form: ClipFormat) -> Decoder:
        raise NotImplementedError

    def check_form(self, form: ClipFormat) -> None:
        """Raise InputError if such a clip cannot be coded here."""
        self.check_size(form.width, form.height)

    def encode(self, pixels: Tensor) -> Encoded:
        raise InputError("a video codec takes clips, as .yuv or .y4m, and no images.")

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"video": self.medium.options}
