"""What the evaluator asks of a video codec: frames to packets and back, one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded
from compressai_runner.config.schema import ConfigSection, Count, Whole, Word, validate
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.support.errors import InputError


def _spelling(value: Any) -> str:
    """`BT.709` and 709 are `bt709`."""
    return "bt" + str(value).strip().lower().removeprefix("bt").lstrip(".-_ ")


Matrix = Annotated[Literal["bt709", "bt601", "bt2020"], BeforeValidator(_spelling)]
ColourRange = Annotated[Literal["full", "limited"], Word]


class VideoSettings(ConfigSection):
    """How clips are coded and scored. The defaults are those of CompressAI's `eval_model`."""

    #: Frames from one intra frame to the next. With 0, only the first is one.
    intra_period: Whole = 0
    #: The most that are taken of each clip. None is all.
    frames: Count | None = None
    matrix: Matrix = "bt709"
    colour_range: ColourRange = "full"

    def changed(self, **values: Any) -> "VideoSettings":
        given = {key: value for key, value in values.items() if value is not None}
        return validate(VideoSettings, self.model_dump() | given)

    def colour(self, form: ClipFormat) -> Colour:
        return Colour(form, self.matrix, self.colour_range == "limited")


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

    settings = VideoSettings()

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
        return super().describe() | {"video": self.settings.model_dump()}
