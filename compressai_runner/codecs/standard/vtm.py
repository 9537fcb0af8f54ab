"""VVC's intra coding of images by the user's own build of VTM, with CompressAI's arguments."""

import os
import shutil
from pathlib import Path

from compressai_runner.codecs.standard.base import Scale
from compressai_runner.codecs.standard.outside import OutsideCodec, RawFormat
from compressai_runner.codecs.standard.planes import Depth
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.support.errors import InputError
from compressai_runner.support.files import typed_path

_VARIABLE = "COMPRESSAI_RUNNER_VTM"
_PROGRAMS = (("EncoderAppStatic", "DecoderAppStatic"), ("EncoderApp", "DecoderApp"))
_CONFIG = "encoder_intra_vtm.cfg"


@CODECS.register("vtm", settings=(17, 22, 27, 32, 37, 42), title="VTM")
class VtmCodec(OutsideCodec):
    """Codes an image as one frame of full-range BT.709 in 4:4:4.

    Args:
        qp: The quantisation parameter.
        path: VTM's folder, or that of its programs. By default, the environment says.
        config: The encoder's config. By default, VTM's own for intra coding.
        depth: That of the planes which VTM reads and writes. Its config sets the depth within.
    """

    scale = Scale("QP", 63, 0)

    def __init__(
        self, qp: float, *, path: Path | None = None, config: Path | None = None, depth: Depth = 8
    ) -> None:
        self.scale.check("VTM", qp)
        encoder, decoder = _programs(path)
        self.found_options = {"path": encoder.parent}
        config = config or _usual_config(encoder)
        if not os.path.isfile(config):
            raise InputError(f"there is no file {config}. Give the path of VTM's {_CONFIG}.")
        # VTM reads its arguments in order, so those after the config override it.
        encoding = [
            *(str(encoder), "-c", str(config), "-i", "{input}", "-b", "{bitstream}"),
            *("-o", os.devnull, "-q", "{setting}", "-wdt", "{width}", "-hgt", "{height}"),
            *("-fr", "1", "-f", "1", "--InputChromaFormat=444", f"--InputBitDepth={depth}"),
            "--ConformanceWindowMode=1",
        ]
        decoding = [str(decoder), "-b", "{bitstream}", "-o", "{output}", "-d", str(depth)]
        title = "VTM" if config.name == _CONFIG else f"VTM {config.stem}"
        super().__init__(title, qp, (encoding, decoding), RawFormat("yuv", "444", depth))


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


def _usual_config(encoder: Path) -> Path:
    """Find the intra config beside the encoder, or in the `cfg` of the checkout that holds it."""
    real = encoder.resolve()
    for folder in (encoder.parent, *(parent / "cfg" for parent in real.parents)):
        if os.path.isfile(folder / _CONFIG):
            return folder / _CONFIG
    raise InputError(f"there is no cfg/{_CONFIG} above {real}. Add the option config=FILE.")
