"""x264 and x265 through PyAV, on one thread and in low delay, by default tuned for PSNR."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any, Literal

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.standard.base import Scale
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.codecs.video import Decoder, Encoder, Packet, VideoCodec
from compressai_runner.media.clips import pyav
from compressai_runner.media.clips.formats import CHROMA_STEPS, ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.media.clips.schedule import Group
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.memory import require_memory

_DECODERS = {"x264": "h264", "x265": "hevc"}
_USUAL = (17, 22, 27, 32, 37, 42, 47)
_CRF = Scale("CRF", 51, 1, whole=False)

_PARAMETERS = {
    "x264": "bframes=0:scenecut=0:keyint={}",
    "x265": "bframes=0:scenecut=0:keyint={}:open-gop=0:info=0:pools=none:log-level=none",
}
# x265 takes only one `tune`, which is `zerolatency` here. These are what its others would set.
_X265_TUNES = {
    "psy": "",
    "psnr": ":aq-strength=0:psy-rd=0:psy-rdoq=0",
    "ssim": ":aq-mode=2:psy-rd=0:psy-rdoq=0",
}
# x264 lists its settings in an SEI unit, as x265 does without `info=0`. That is no cost of coding.
_SETTINGS_TEXT = re.compile(rb"\x00\x00\x01\x06\x05.*?x264 - core.*?(?=\x00\x00\x01)", re.DOTALL)
_NEVER = {"x264": "infinite", "x265": "-1"}
_MIN_SIDE = {"x264": 2, "x265": 64}


class X26xCodec(VideoCodec):
    """Codes clips with x264 or x265 at one CRF, as an Annex B stream with its parameter sets."""

    worker_memory: int = 200

    def __init__(
        self,
        name: str,
        crf: float,
        *,
        tune: Literal["psnr", "psy", "ssim"] = "psnr",
        preset: pyav.Preset = "medium",
    ) -> None:
        _CRF.check(name, crf)
        self.name = name
        self.crf = crf
        self.tune = tune
        tunes = f"{tune},zerolatency" if name == "x264" and tune != "psy" else "zerolatency"
        self._options = {"preset": preset, "tune": tunes}
        self.bitstream_suffix = f".{_DECODERS[name]}"
        self._library = pyav.library(name)

    def encoder(self, form: ClipFormat) -> Encoder:
        self.check_form(form)
        av, numbers = pyav.module(), itertools.count()
        own = {"crf": str(self.crf), f"{self.name}-params": self._parameters}
        coder = pyav.encoder(self.name, form, own | self._options)

        def encode(frames: Iterable[Planes], group: Group) -> Packet:
            (planes,) = frames
            frame = pyav.frame_of(planes, form)
            frame.pts = next(numbers)
            try:
                (packet,) = coder.encode(frame)
            except (av.FFmpegError, ValueError) as error:
                raise RunError(
                    f"{self.name} gave no packet for a frame of {form}: {error}"
                ) from None
            return Packet(_SETTINGS_TEXT.sub(b"", bytes(packet)), intra=packet.is_keyframe)

        return encode

    def decoder(self, form: ClipFormat) -> Decoder:
        av, coder = pyav.module(), pyav.decoder(_DECODERS[self.name])

        def decode(data: bytes, group: Group) -> list[Planes]:
            try:
                (frame,) = coder.decode(av.Packet(data))
            except (av.FFmpegError, ValueError) as error:
                raise UndecodableError(f"a packet gave no frame: {error}") from None
            return [pyav.planes_of(frame, form)]

        return decode

    def check_form(self, form: ClipFormat) -> None:
        down, across = CHROMA_STEPS[form.chroma]
        least = _MIN_SIDE[self.name]
        if form.height % down or form.width % across or min(form.width, form.height) < least:
            raise InputError(
                f"{self.name} needs whole chroma samples and sides of {least} or more, and this is "
                f"{form}. Crop or pad the clip."
            )
        layouts = pyav.module().Codec(f"lib{self.name}", "w").video_formats
        if pyav.pixel_format(form) not in (layout.name for layout in layouts):
            raise InputError(f"this {self.name} takes no clip of {form}. Convert it to fewer bits.")
        require_memory(form.width * form.height * self.worker_memory, str(form))

    def describe(self) -> dict[str, Any]:
        own = {"codec": self.name, "crf": self.crf, **self._options, "parameters": self._parameters}
        return super().describe() | own | {"library": self._library, "device": "cpu"}

    def identity(self) -> str:
        return str(self.describe())

    @property
    def _parameters(self) -> str:
        period = self.medium.settings.intra_period or _NEVER[self.name]
        tuning = _X265_TUNES[self.tune] if self.name == "x265" else ""
        return _PARAMETERS[self.name].format(period) + tuning


for _name in _DECODERS:
    CODECS.register(_name, settings=_USUAL)(functools.partial(X26xCodec, _name))
