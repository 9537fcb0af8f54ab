"""x264 and x265 through PyAV, on one thread, set as for CompressAI's published curves."""

import functools
import itertools
import re
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from compressai_runner.codecs.codec import UndecodableError
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.codecs.video import Decoder, Encoder, Packet, VideoCodec
from compressai_runner.media.clips.formats import CHROMA_STEPS, ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.support.errors import InputError, RunError
from compressai_runner.support.extras import import_extra, install_command
from compressai_runner.support.memory import require_memory

DECODERS = {"x264": "h264", "x265": "hevc"}
USUAL_CRFS = (17, 22, 27, 32, 37, 42, 47)
MAX_CRF = 51

# A CRF's meaning depends on the frame rate. CompressAI leaves ffmpeg's default for raw video.
_RATE = 25
_OPTIONS = {"preset": "medium", "tune": "zerolatency"}
_PARAMETERS = {
    "x264": "bframes=0:scenecut=0:keyint={}",
    "x265": "bframes=0:scenecut=0:keyint={}:open-gop=0:info=0:pools=none:log-level=none",
}
# x264 lists its settings in an SEI unit, as x265 does without `info=0`. That is no cost of coding.
_SETTINGS_TEXT = re.compile(rb"\x00\x00\x01\x06\x05.*?x264 - core.*?(?=\x00\x00\x01)", re.DOTALL)
_NEVER = {"x264": "infinite", "x265": "-1"}
_MIN_SIDE = {"x264": 2, "x265": 64}


class X26xCodec(VideoCodec):
    """Codes clips with x264 or x265 at one CRF, as an Annex B stream with its parameter sets."""

    worker_memory: int = 200

    def __init__(self, name: str, crf: float) -> None:
        if not 1 <= crf <= MAX_CRF:
            raise InputError(f"{name}'s CRF is a number from 1 to {MAX_CRF}.")
        self.name = name
        self.crf = crf
        self.bitstream_suffix = f".{DECODERS[name]}"
        av = _av()
        if f"lib{name}" not in av.codecs_available:
            # Its wheels have both encoders. A build from source has those of the machine's FFmpeg.
            cure = install_command("--force-reinstall", "--only-binary", "av", "av")
            raise InputError(f"this PyAV has no {name}. Run: {cure}")
        self._library = f"PyAV {av.__version__}, FFmpeg {av.ffmpeg_version_info}"

    def encoder(self, form: ClipFormat) -> Encoder:
        self.check_form(form)
        av, numbers = _av(), itertools.count()
        coder = av.CodecContext.create(f"lib{self.name}", "w")
        coder.width, coder.height, coder.pix_fmt = form.width, form.height, _pixel_format(form)
        coder.framerate, coder.time_base = Fraction(_RATE), Fraction(1, _RATE)
        coder.thread_count = 1
        coder.options = {"crf": str(self.crf), f"{self.name}-params": self._parameters, **_OPTIONS}

        def encode(planes: Planes) -> Packet:
            frame = av.VideoFrame(form.width, form.height, _pixel_format(form))
            for samples, plane in zip(_samples(frame, form), planes, strict=True):
                samples[...] = plane.numpy()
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
        av = _av()
        coder = av.CodecContext.create(DECODERS[self.name], "r")
        coder.thread_count = 1

        def decode(data: bytes) -> Planes:
            try:
                (frame,) = coder.decode(av.Packet(data))
            except (av.FFmpegError, ValueError) as error:
                raise UndecodableError(f"a packet gave no frame: {error}") from None
            return tuple(torch.from_numpy(s.astype(np.int16)) for s in _samples(frame, form))

        return decode

    def check_form(self, form: ClipFormat) -> None:
        down, across = CHROMA_STEPS[form.chroma]
        least = _MIN_SIDE[self.name]
        if form.height % down or form.width % across or min(form.width, form.height) < least:
            raise InputError(
                f"{self.name} needs whole chroma samples and sides of {least} or more, and this is "
                f"{form}. Crop or pad the clip."
            )
        require_memory(form.width * form.height * self.worker_memory, str(form))

    def describe(self) -> dict[str, Any]:
        own = {"codec": self.name, "crf": self.crf, **_OPTIONS, "parameters": self._parameters}
        return super().describe() | own | {"library": self._library, "device": "cpu"}

    def identity(self) -> str:
        return str(self.describe())

    @property
    def _parameters(self) -> str:
        return _PARAMETERS[self.name].format(self.medium.settings.intra_period or _NEVER[self.name])


def _av() -> Any:
    return import_extra("video", "x264 or x265")


def _pixel_format(form: ClipFormat) -> str:
    return f"yuv{form.chroma}p" + f"{form.depth}le" * (form.depth > 8)


def _samples(frame: Any, form: ClipFormat) -> list[np.ndarray]:
    """Return views of a frame's planes, without the padding at the ends of their rows."""
    found = []
    for plane, (rows, columns) in zip(frame.planes, form.shapes, strict=True):
        padded = np.frombuffer(plane, form.dtype).reshape(rows, -1)
        found.append(padded[:, :columns])
    return found


for _name in DECODERS:
    CODECS.register(_name, settings=USUAL_CRFS)(functools.partial(X26xCodec, _name))
