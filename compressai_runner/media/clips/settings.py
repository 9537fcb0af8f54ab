"""The settings with which clips are coded and scored."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from compressai_runner.config.schema import ConfigSection, Count, Whole, Word
from compressai_runner.curves.result.protocol import UNSTATED
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.formats import ClipFormat, ColourRange


def _spelling(value: Any) -> str:
    """Normalise a colour matrix's name, so that `BT.709` and 709 are `bt709`."""
    word = str(value).strip().lower()
    return word if word == "auto" else "bt" + word.removeprefix("bt").lstrip(".-_ ")


Matrix = Annotated[Literal["bt709", "bt601", "bt2020"], BeforeValidator(_spelling)]
#: `auto` is the matrix that each clip states, or else `bt709`.
MatrixSetting = Annotated[Literal["auto", "bt709", "bt601", "bt2020"], BeforeValidator(_spelling)]
#: `auto` is the range that each clip states, or else `full`.
RangeSetting = Annotated[Literal["auto", "full", "limited"], Word]
Chroma = Annotated[Literal["bicubic", "nearest"], Word]


class VideoSettings(ConfigSection):
    """How clips are coded and scored. The defaults are CompressAI's, but for what clips state."""

    #: Frames from one intra frame to the next. With 0, only the first is one.
    intra_period: Whole = 0
    #: The most frames to take of each clip. None means all.
    frames: Count | None = None
    matrix: MatrixSetting = "auto"
    colour_range: RangeSetting = "auto"
    #: The inter frames after which a learned codec's state is made anew. 0 means never.
    reset_period: Whole = 0
    chroma: Chroma = "bicubic"

    def recorded(self) -> dict[str, Any]:
        """Return what results and bundles state. The last two are left out at their defaults."""
        always = self.model_dump(exclude={*UNSTATED})
        return always | self.model_dump(exclude_defaults=True)

    def range_of(self, form: ClipFormat) -> ColourRange:
        """Return the colour range in which clips of this format are converted."""
        if self.colour_range == "auto":
            return form.stated_range or "full"
        return self.colour_range

    def matrix_of(self, form: ClipFormat) -> str:
        """Return the matrix with which clips of this format are converted."""
        if self.matrix == "auto":
            return form.stated_matrix or "bt709"
        return self.matrix

    def colour(self, form: ClipFormat) -> Colour:
        """Return the converter between YUV and RGB for clips of this format."""
        return Colour(form, self.matrix_of(form), self.range_of(form) == "limited", self.chroma)

    def written(self, form: ClipFormat) -> ClipFormat:
        """Return the format that a clip's decoded file states. Planes of RGB say how they came."""
        if not form.is_from_rgb:
            return form
        return replace(form, stated_range=self.range_of(form), stated_matrix=self.matrix_of(form))
