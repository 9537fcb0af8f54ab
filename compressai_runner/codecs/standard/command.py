"""Any outside encoder of images or clips, from a YAML template with its two commands."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from compressai_runner.codecs.codec import Codec
from compressai_runner.codecs.standard.outside import OutsideCodec, RawFormat, placeholders_in
from compressai_runner.codecs.standard.planes import Depth, Subsampling
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.config.reading import read_file
from compressai_runner.config.schema import ConfigSection, Word, validate
from compressai_runner.media.clips.formats import ColourRange
from compressai_runner.media.clips.settings import Matrix
from compressai_runner.support.errors import InputError, blaming, suggest
from compressai_runner.support.files import typed_path

# The decoder gets neither the original nor the setting, since the rate would not count them.
_REQUIRED = {"encode": ("input", "bitstream", "setting"), "decode": ("bitstream", "output")}
_OPTIONAL = ("width", "height", "subsampling", "depth", "folder")
_OF_A_CLIP = ("frames", "intra_period", "fps")
_OF_PLANES = {"subsampling", "depth", "matrix", "colour_range"}


class Template(ConfigSection):
    """The keys of a template. docs/evaluate/standard-codecs.md explains them."""

    name: str = ""
    encode: Any
    decode: Any
    format: Annotated[Literal["png", "ppm", "y4m", "yuv"], Word]
    suffix: Annotated[str, Field(min_length=1)] = ".bin"
    subsampling: Annotated[Subsampling, BeforeValidator(lambda v: str(v).replace(":", ""))] = "444"
    depth: Depth = 8
    matrix: Matrix = "bt709"
    colour_range: ColourRange = "full"


@CODECS.register("command")
def _command(setting: float, *, template: Path) -> Codec:
    keys = validate(Template, read_file(template).data)
    raw = RawFormat(keys.format, keys.subsampling, keys.depth, keys.matrix, keys.colour_range)
    if raw.is_rgb and (unused := sorted(_OF_PLANES & keys.model_fields_set)):
        raise InputError(f"a {raw.format} file is 8-bit RGB. Leave this key out.", unused[0])
    if not (ending := keys.suffix.removeprefix(".")).isalnum():
        raise InputError("expected a file's ending, such as .obu.", "suffix")
    with blaming(key="encode"):
        encoding = _arguments(keys.encode, _REQUIRED["encode"], _OF_A_CLIP, template.parent)
    with blaming(key="decode"):
        decoding = _arguments(keys.decode, _REQUIRED["decode"], (), template.parent)
    title = keys.name or template.stem
    # A `.yuv` does not tell the encoder its planes, so the command is written for one kind.
    untold = {"subsampling", "depth"} - placeholders_in(encoding)
    fixed = untold if raw.format == "yuv" else untold & keys.model_fields_set
    return OutsideCodec(title, setting, (encoding, decoding), raw, f".{ending}", sorted(fixed))


def _arguments(
    listed: Any, required: Sequence[str], further: Sequence[str], folder: Path
) -> list[str]:
    """Check a template's command, and return it with its program found and `{folder}` filled in."""
    if not (isinstance(listed, list) and listed):
        raise InputError('expected a list of arguments, such as [aomdec, -o, "{output}", ...].')
    for word in listed:
        if type(word) not in (str, int):  # YAML read it as another type, and lost its spelling
            raise InputError(f'put quotes around argument {listed.index(word)}, as in "{{input}}".')
    used = sorted(placeholders_in([*map(str, listed)]))
    for name in used:
        if name not in (known := (*required, *further, *_OPTIONAL)):
            raise InputError(f"this command has no placeholder {{{name}}}. {suggest(name, known)}")
    for name in required:
        if name not in used:
            raise InputError(f"the command does not use {{{name}}}. Add it.")
    program, *rest = (str(word).replace("{folder}", str(folder)) for word in listed)
    found = shutil.which(folder / typed_path(program) if os.sep in program else program)
    if not found:
        raise InputError(
            f"there is no program {program} that can be run. Install it, or give its path."
        )
    return [os.path.abspath(found), *rest]
