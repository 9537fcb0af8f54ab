"""Scores any Codec by really writing each image to bytes and reading it back."""

import time
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from compressai_runner.codecs.codec import Codec
from compressai_runner.data.reading import Picture, digest
from compressai_runner.evaluation.metrics import METRICS, decibels
from compressai_runner.support.errors import RunError

Row = dict[str, Any]


class Evaluator:
    def __init__(self, codec: Codec, metrics: Iterable[str] = tuple(METRICS)) -> None:
        self.codec = codec
        self.metrics = list(metrics)
        self._warm = False

    def score(self, picture: Picture) -> tuple[Row, Tensor]:
        """The image's row of the result file, and the decoded image."""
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
        row |= {name: METRICS[name](pixels, decoded) for name in self.metrics}
        if "ms-ssim-rgb" in row:
            row["ms-ssim-db-rgb"] = ms_ssim_db(row["ms-ssim-rgb"])
        return row | {"digest": digest(pixels), "conversions": list(picture.conversions)}, decoded

    def _round_trip(self, pixels: Tensor) -> tuple[Row, Tensor]:
        if not self._warm:
            self.codec.decode(self.codec.encode(pixels).data)
            self._warm = True
        start = time.perf_counter()
        encoded = self.codec.encode(pixels)
        middle = time.perf_counter()
        decoded = self.codec.decode(encoded.data)
        end = time.perf_counter()
        area = pixels.shape[1] * pixels.shape[2]
        return {
            "bytes": len(encoded.data),
            "header_bytes": len(encoded.data) - encoded.payload_bytes,
            "payload_bytes": encoded.payload_bytes,
            "bpp": 8 * len(encoded.data) / area,
            "bpp-payload": 8 * encoded.payload_bytes / area,
            "encoding_time": middle - start,
            "decoding_time": end - middle,
        }, decoded


def ms_ssim_db(value: float | None) -> float | None:
    return None if value is None else decibels(1 - value)
