"""Scores any Codec by really writing each image or clip to bytes and reading it back."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from compressai_runner.codecs.codec import Codec, Encoded, OtherSymbolsError, UndecodableError
from compressai_runner.codecs.video import VideoCodec
from compressai_runner.media.clips.reading import Clip
from compressai_runner.media.images.picture import Picture
from compressai_runner.scoring.metrics import METRICS, decibels, measure
from compressai_runner.scoring.video import round_trips, score_clip
from compressai_runner.support.errors import InputError, RunError

Row = dict[str, Any]


class Evaluator:
    def __init__(self, codec: Codec, metrics: Iterable[str] | None = None) -> None:
        self.codec = codec
        self.metrics = list(METRICS if metrics is None else metrics)
        #: Whether the codec has made its untimed round trip.
        self.warm = False

    def score(self, subject: Picture | Clip) -> tuple[Row, Tensor]:
        """Its row of the result file, and the decoded image or last frame."""
        try:
            row, decoded = (
                self._clip(subject) if isinstance(subject, Clip) else self._image(subject)
            )
        except UndecodableError as error:
            cause = error.MODELS_FAULT if isinstance(error, OtherSymbolsError) else error
            raise RunError(f"{subject.name} was encoded, but not decoded: {cause}") from error
        if "ms-ssim-rgb" in row:
            row["ms-ssim-db-rgb"] = ms_ssim_db(row["ms-ssim-rgb"])
        return row, decoded

    def _clip(self, clip: Clip) -> tuple[Row, Tensor]:
        if not isinstance(self.codec, VideoCodec):
            raise InputError(f"{clip.path} is video, and the codec is for images.")
        if not self.warm:
            list(round_trips(self.codec, clip, frames=2))
            self.warm = True
        return score_clip(self.codec, clip, self.metrics)

    def _image(self, picture: Picture) -> tuple[Row, Tensor]:
        pixels = picture.pixels
        _, height, width = pixels.shape
        row: Row = {"name": picture.name, "width": width, "height": height}
        estimate = self.codec.estimate(pixels)
        if self.codec.writes_bytes:
            measured, decoded = self._round_trip(pixels)
            row |= measured
        else:
            assert estimate is not None
            row |= {"bytes": None, "bpp": estimate.bits / (width * height)}
            decoded = estimate.reconstruction
        if estimate is not None:
            row["bpp-estimate"] = estimate.bits / (width * height)
        if decoded.shape != pixels.shape:
            shapes = f"{list(decoded.shape)}, not {list(pixels.shape)}"
            raise RunError(f"{picture.name} was decoded to the shape {shapes}.")
        if decoded.dtype != torch.uint8:
            raise RunError(f"{picture.name} was decoded to {decoded.dtype}, not to torch.uint8.")
        row |= measure(self.metrics, pixels, decoded)
        return row | {"digest": picture.digest, "conversions": list(picture.conversions)}, decoded

    def _round_trip(self, pixels: Tensor) -> tuple[Row, Tensor]:
        if not self.warm:
            self.codec.decode(self._encode(pixels).data)
            self.warm = True
        start = time.perf_counter()
        encoded = self._encode(pixels)
        middle = time.perf_counter()
        decoded = self.codec.decode(encoded.data).cpu()  # which also waits for a GPU
        end = time.perf_counter()
        area = pixels.shape[1] * pixels.shape[2]
        payload = len(encoded.data) if encoded.payload_bytes is None else encoded.payload_bytes
        return {
            "bytes": len(encoded.data),
            "header_bytes": len(encoded.data) - payload,
            "payload_bytes": payload,
            "bpp": 8 * len(encoded.data) / area,
            "bpp-payload": 8 * payload / area,
            "encoding_time": middle - start,
            "decoding_time": end - middle,
        }, decoded

    def _encode(self, pixels: Tensor) -> Encoded:
        encoded = self.codec.encode(pixels)
        return Encoded(encoded) if isinstance(encoded, bytes) else encoded


def ms_ssim_db(value: float | None) -> float | None:
    return None if value is None else decibels(1 - value)
