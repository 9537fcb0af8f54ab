"""HEVC's intra coding of images, through PyAV's x265. It is what BPG does."""

import re
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from compressai_runner.codecs.codec import Encoded, UndecodableError
from compressai_runner.codecs.standard.base import Scale, StandardCodec
from compressai_runner.codecs.standard.planes import Depth, StillColour, Subsampling
from compressai_runner.codecs.standard.registry import CODECS
from compressai_runner.media.clips import pyav
from compressai_runner.media.clips.formats import CHROMA_STEPS, MAX_SIDE, ClipFormat
from compressai_runner.support.errors import RunError

# Without `ipratio=1`, x265 would code an intra frame 3 below the QP that it is given.
_PARAMETERS = "keyint=1:ipratio=1:info=0:range=full:colormatrix=smpte170m:pools=none:log-level=none"
# x265 takes no picture that is smaller than one coding tree unit.
_MIN_SIDE = 64
# A padded image's own size follows as text in a NAL unit of type 48, which decoders pass over.
_SIZE_UNIT = b"\x00\x00\x01\x60\x01"
_SIZE = re.compile(re.escape(_SIZE_UNIT) + rb"(\d+)x(\d+)\Z")


@CODECS.register("hevc", settings=(17, 22, 27, 32, 37, 42), title="HEVC")
class HevcCodec(StandardCodec):
    """Codes an image as one intra frame of full-range BT.601, in an Annex B stream."""

    name = "HEVC"
    scale = Scale("QP", 51, 0)
    max_side = MAX_SIDE
    worker_memory = 200
    bitstream_suffix = ".hevc"

    def __init__(
        self,
        qp: float,
        *,
        tune: Literal["psnr", "psy"] = "psnr",
        preset: pyav.Preset = "slow",
        subsampling: Subsampling = "444",
        depth: Depth = 10,
    ) -> None:
        self.scale.check("HEVC", qp)
        self.qp = qp
        self.subsampling = subsampling
        self.depth = depth
        self._options = {"preset": preset} if tune == "psy" else {"preset": preset, "tune": tune}
        self._library = pyav.library("x265")

    def encode(self, pixels: Tensor) -> Encoded:
        _, height, width = pixels.shape
        down, across = CHROMA_STEPS[self.subsampling]
        rows = max(height + height % down, _MIN_SIDE)
        columns = max(width + width % across, _MIN_SIDE)
        padded = F.pad(pixels, (0, columns - width, 0, rows - height), mode="replicate")
        colour, parameters = self._colour(columns, rows), f"qp={self.qp}:{_PARAMETERS}"
        coder = pyav.encoder("x265", colour.form, self._options | {"x265-params": parameters})
        frame = pyav.frame_of(colour.planes_of(padded), colour.form)
        try:
            data = b"".join(map(bytes, [*coder.encode(frame), *coder.encode(None)]))
        except pyav.module().FFmpegError as error:
            raise RunError(
                f"x265 cannot code an image of {colour.form}: {error.strerror}"
            ) from None
        if padded.shape != pixels.shape:
            data += _SIZE_UNIT + f"{width}x{height}".encode()
        return Encoded(data)

    def decode(self, data: bytes) -> Tensor:
        av, coder = pyav.module(), pyav.decoder("hevc")
        try:
            (frame,) = coder.decode(av.Packet(data)) + coder.decode(None)
        except (av.FFmpegError, ValueError) as error:
            raise UndecodableError(f"the stream gave no picture: {error}") from None
        colour = self._colour(frame.width, frame.height)
        pixels = colour.pixels_of(pyav.planes_of(frame, colour.form))
        size = _SIZE.search(data)
        return pixels[:, : int(size[2]), : int(size[1])] if size else pixels

    def describe(self) -> dict[str, Any]:
        form = {"subsampling": ":".join(self.subsampling), "depth": self.depth}
        own = {"codec": "HEVC", "qp": self.qp, **self._options, **form, "parameters": _PARAMETERS}
        return own | {"library": self._library, "device": "cpu"}

    def _colour(self, width: int, height: int) -> StillColour:
        return StillColour(ClipFormat(width, height, self.subsampling, self.depth), "bt601", False)
