"""Opens FFmpeg's encoders and decoders through PyAV, on one thread, and converts their frames."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import torch

from compressai_runner.media.clips.formats import ClipFormat
from compressai_runner.media.clips.reading import Planes
from compressai_runner.support.errors import InputError
from compressai_runner.support.extras import import_extra, install_command

Preset = Literal[
    "ultrafast", "superfast", "veryfast", "faster", "fast",
    "medium", "slow", "slower", "veryslow", "placebo",
]  # fmt: skip

# A CRF's meaning depends on the frame rate. CompressAI leaves ffmpeg's default for raw video.
_RATE = 25


def module(what: str = "x264 or x265") -> Any:
    return import_extra("video", what)


def library(name: str) -> str:
    """Return the versions of what runs `x264` or `x265`, or raise if that is not installed."""
    av = module()
    if f"lib{name}" not in av.codecs_available:
        # Its wheels have both encoders. A build from source has those of the machine's FFmpeg.
        cure = install_command("--force-reinstall", "--only-binary", "av", "av")
        raise InputError(f"this PyAV has no {name}. Run: {cure}")
    return f"PyAV {av.__version__}, FFmpeg {av.ffmpeg_version_info}"


def encoder(name: str, form: ClipFormat, options: Mapping[str, str]) -> Any:
    """Return a new `x264` or `x265` for frames of this format."""
    coder = module().CodecContext.create(f"lib{name}", "w")
    coder.width, coder.height, coder.pix_fmt = form.width, form.height, pixel_format(form)
    coder.framerate, coder.time_base = Fraction(_RATE), Fraction(1, _RATE)
    coder.thread_count = 1
    coder.options = dict(options)
    return coder


def decoder(name: str) -> Any:
    """Return a new decoder of `h264` or `hevc`."""
    coder = module().CodecContext.create(name, "r")
    coder.thread_count = 1
    return coder


def frame_of(planes: Planes, form: ClipFormat) -> Any:
    frame = module().VideoFrame(form.width, form.height, pixel_format(form))
    for samples, plane in zip(_samples(frame, form), planes, strict=True):
        samples[...] = plane.numpy()
    return frame


def planes_of(frame: Any, form: ClipFormat) -> Planes:
    return tuple(torch.from_numpy(samples.astype(np.int16)) for samples in _samples(frame, form))


def pixel_format(form: ClipFormat) -> str:
    """Return FFmpeg's name for the format, such as `yuv420p` or `yuv444p10le`."""
    layout = "gray" if form.chroma == "400" else f"yuv{form.chroma}p"
    return layout if form.depth == 8 else f"{layout}{form.depth}le"


def _samples(frame: Any, form: ClipFormat) -> list[np.ndarray]:
    """Return views of a frame's planes, without the padding at the ends of their rows."""
    return [
        np.frombuffer(plane, form.dtype).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes[: len(form.shapes)]
    ]
