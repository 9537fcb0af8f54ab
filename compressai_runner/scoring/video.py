"""Scores a clip by really coding it. Encoder, decoder and metrics hold one frame at a time."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from compressai_runner.codecs.video import Packet, VideoCodec, VideoSettings
from compressai_runner.media.clips.colour import Colour
from compressai_runner.media.clips.reading import Clip, Planes
from compressai_runner.media.samples import RGB8
from compressai_runner.scoring.metrics import BUILT_IN, measure, ms_ssim, psnr

_TIMES = ("encoding_time", "decoding_time")


@dataclass(frozen=True)
class CodedFrame:
    """`rgb` is the decoded frame, from 0 to 1."""

    original: Planes
    packet: Packet
    planes: Planes
    rgb: Tensor
    seconds: tuple[float, float]


def round_trips(codec: VideoCodec, clip: Clip, frames: int | None) -> Iterator[CodedFrame]:
    """The decoder is given nothing but the packets' bytes."""
    encode, decode = codec.encoder(clip.form), codec.decoder(clip.form)
    colour = codec.settings.colour(clip.form)
    for original in clip.frames(stop=frames):
        start = time.perf_counter()
        packet = encode(original)
        middle = time.perf_counter()
        decoded = decode(packet.data)
        seconds = middle - start, time.perf_counter() - middle
        if isinstance(decoded, Tensor):
            yield CodedFrame(original, packet, colour.to_planes(decoded), decoded, seconds)
        else:
            yield CodedFrame(original, packet, decoded, colour.to_rgb(decoded), seconds)


def score_clip(
    codec: VideoCodec, clip: Clip, metrics: Sequence[str]
) -> tuple[dict[str, Any], Tensor]:
    """The clip's row, with one for each frame in it, and the last decoded frame in 8-bit RGB."""
    colour, frames, payload = codec.settings.colour(clip.form), [], 0
    for coded in round_trips(codec, clip, codec.settings.frames):
        size, packet = len(coded.packet.data), coded.packet
        payload += size if packet.payload_bytes is None else packet.payload_bytes
        measures = _quality(coded, colour, metrics) | dict(zip(_TIMES, coded.seconds, strict=True))
        frames.append({"intra": packet.intra, "bytes": size, **measures})
    total, count, form = sum(frame["bytes"] for frame in frames), len(frames), clip.form
    area = form.width * form.height * count
    row = {
        "name": clip.name,
        "width": form.width,
        "height": form.height,
        "chroma": form.chroma,
        "bit_depth": form.depth,
        "frame_count": count,
        "frame_rate": form.rate and float(form.rate),
        "bytes": total,
        "header_bytes": total - payload,
        "payload_bytes": payload,
        "bpp": 8 * total / area,
        "bpp-payload": 8 * payload / area,
        "bitrate": form.rate and float(8 * total * form.rate / count / 1000),
    }
    for key in measures:
        values = [frame[key] for frame in frames if frame[key] is not None]
        row[key] = statistics.fmean(values) if values else None
    known = {"digest": clip.digest, "conversions": list(clip.conversions), "frames": frames}
    return row | known, RGB8.quantize(coded.rgb)


def frame_of(clip: Clip, settings: VideoSettings, number: int) -> Tensor:
    """In 8-bit RGB, to be shown."""
    (planes,) = clip.frames(number, number + 1)
    return RGB8.quantize(settings.colour(clip.form).to_rgb(planes))


def _quality(coded: CodedFrame, colour: Colour, metrics: Sequence[str]) -> dict[str, Any]:
    peak, rgb = colour.form.peak, colour.to_rgb(coded.original)
    original, decoded = colour.rounded(rgb), colour.rounded(coded.rgb)
    y, u, v = (psnr(a, b, peak) for a, b in zip(coded.original, coded.planes, strict=True))
    found: dict[str, Any] = {"psnr-rgb": psnr(original, decoded, peak)}
    found |= {"psnr-y": y, "psnr-u": u, "psnr-v": v, "psnr-yuv": (4 * y + u + v) / 6}
    if "ms-ssim-rgb" in metrics:
        found["ms-ssim-rgb"] = ms_ssim(original, decoded, peak)
        found["ms-ssim-y"] = ms_ssim(coded.original[0][None], coded.planes[0][None], peak)
    if own := [name for name in metrics if name not in BUILT_IN]:
        found |= measure(own, RGB8.quantize(rgb), RGB8.quantize(coded.rgb))
    return found
