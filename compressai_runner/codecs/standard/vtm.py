"""VVC by the user's own build of VTM: images with CompressAI's arguments, clips with DCVC's."""

import os
import shutil
from pathlib import Path
from typing import Any

from compressai_runner.codecs.standard.base import Scale
from compressai_runner.codecs.standard.outside import OutsideCodec, RawFormat
from compressai_runner.codecs.standard.planes import Depth
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

_VARIABLE = "COMPRESSAI_RUNNER_VTM"
_PROGRAMS = (("EncoderAppStatic", "DecoderAppStatic"), ("EncoderApp", "DecoderApp"))
_CONFIG, _LOW_DELAY = "encoder_intra_vtm.cfg", "encoder_lowdelay_vtm.cfg"
_LOW_DELAY_GOP = 8


@CODECS.register("vtm", settings=(17, 22, 27, 32, 37, 42), title="VTM")
class VtmCodec(OutsideCodec):
    """Codes an image as one frame of full-range BT.709 in 4:4:4, and a clip as it is.

    Args:
        qp: The quantisation parameter.
        path: VTM's folder, or that of its programs. By default, the environment says.
        config: The encoder's config. By default, VTM's own for intra coding, or for low delay.
        depth: That of the planes which VTM reads and writes. Its config sets the depth within.
    """

    scale = Scale("QP", 63, 0)

    def __init__(
        self, qp: float, *, path: Path | None = None, config: Path | None = None, depth: Depth = 8
    ) -> None:
        self.scale.check("VTM", qp)
        encoder, decoder = _programs(path)
        self.found_options = {"path": encoder.parent}
        self._programs, self._config = (encoder, decoder), config
        config = config or _usual_config(encoder, _CONFIG)
        if not os.path.isfile(config):
            raise InputError(f"there is no file {config}. Give the path of VTM's {_CONFIG}.")
        planes = "-fr", "1", "-f", "1", "--InputChromaFormat=444", f"--InputBitDepth={depth}"
        commands = _commands(self._programs, config, planes, str(depth))
        title = "VTM" if config.name in (_CONFIG, _LOW_DELAY) else f"VTM {config.stem}"
        super().__init__(title, qp, commands, RawFormat("yuv", "444", depth))

    def for_clips(self) -> OutsideCodec:
        config = self._config or _usual_config(self._programs[0], _LOW_DELAY)
        clip = (
            *("-fr", "{fps}", "-f", "{frames}", "--InputChromaFormat={subsampling}"),
            *("--InputBitDepth={depth}", "--IntraPeriod={intra_period}", "--Level=6.2"),
            # The intra config would code only every eighth frame.
            *("--DecodingRefreshType={refresh}", "--TemporalSubsampleRatio=1"),
        )
        commands = _commands(self._programs, config, clip, "{depth}")
        fixed = ["depth"] if self.raw.depth != 8 else []
        return _ForClips(self.name, self.setting, commands, self.raw, fixed=fixed)


class _ForClips(OutsideCodec):
    def check_clip(self, form: ClipFormat, intra_period: int) -> None:
        super().check_clip(form, intra_period)
        is_usual = any(word.endswith(_LOW_DELAY) for word in self.encoding)
        if is_usual and (intra_period % _LOW_DELAY_GOP or intra_period == _LOW_DELAY_GOP):
            raise InputError(
                f"VTM's low delay takes an intra period of 0, 16, 24, 32 and so on, not "
                f"{intra_period}. For another, add config=FILE, such as its {_CONFIG} for 1."
            )

    def values(self, form: ClipFormat, frames: int, intra_period: int) -> dict[str, Any]:
        # 2 makes each intra frame an IDR picture, which VTM refuses if all are intra.
        own = {"intra_period": intra_period or -1, "refresh": 1 if intra_period == 1 else 2}
        return super().values(form, frames, intra_period) | own


def _commands(
    programs: tuple[Path, Path], config: Path, planes: tuple[str, ...], depth: str
) -> tuple[list[str], list[str]]:
    # VTM reads its arguments in order, so those after the config override it.
    encoding = [
        *(str(programs[0]), "-c", str(config), "-i", "{input}", "-b", "{bitstream}"),
        *("-o", os.devnull, "-q", "{setting}", "-wdt", "{width}", "-hgt", "{height}"),
        *(*planes, "--ConformanceWindowMode=1"),
    ]
    return encoding, [str(programs[1]), "-b", "{bitstream}", "-o", "{output}", "-d", depth]


def _programs(path: Path | None) -> tuple[Path, Path]:
    """Find the encoder and the decoder: in `path`, or where the variable says, or on the PATH."""
    if named := path or os.environ.get(_VARIABLE):
        root = Path(os.path.abspath(typed_path(named)))
        folders = [root, root / "bin"]
    else:
        found = (shutil.which(encoder) for encoder, _ in _PROGRAMS)
        folders = [Path(os.path.abspath(each)).parent for each in found if each]
    for folder in folders:
        for encoder, decoder in _PROGRAMS:
            if shutil.which(folder / encoder) and shutil.which(folder / decoder):
                return folder / encoder, folder / decoder
    place = f"in {named}" if named else "on the PATH"
    raise InputError(
        f"VTM's EncoderAppStatic and DecoderAppStatic are not {place}. Name the folder of your "
        f"build, as in vtm:22,27,32:path=FOLDER, or in {_VARIABLE}. For the published curve, "
        "write plain vtm in bdrate or report."
    )


def _usual_config(encoder: Path, name: str) -> Path:
    """Find a config beside the encoder, or in the `cfg` of the checkout that holds it."""
    real = encoder.resolve()
    for folder in (encoder.parent, *(parent / "cfg" for parent in real.parents)):
        if os.path.isfile(folder / name):
            return folder / name
    raise InputError(f"there is no cfg/{name} above {real}. Add the option config=FILE.")
