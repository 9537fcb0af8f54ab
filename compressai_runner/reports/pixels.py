"""Finds a result's images and codecs again, and cuts pictures for the page.

Torch is imported only once there is an image to read.
"""

import base64
import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from compressai_runner.curves.result import Curve, RatePoint
from compressai_runner.media.folders import find_images
from compressai_runner.support.errors import InputError

CROP = 128
THUMBNAIL = 360
# A crop's codec must give the result's own PSNR, but for another machine's arithmetic.
_TOLERANCE_DB = 0.05
# Of a clip, an inter frame that is quick to reach.
_FRAME = 3


class Unavailable(Exception):
    """Why a picture cannot be shown."""


class Pixels:
    """Images are arrays of (height, width, 3), found by the keys of the curves' rows."""

    def __init__(self, curves: Sequence[Curve], run_code: bool) -> None:
        self.run_code = run_code
        self.curves = curves
        self.rows = {k: row for c in reversed(curves) for k, row in c.points[0].rows.items()}
        self._thumbnails: dict[str, str] = {}
        self._clips: dict[str, Any] = {}

    def frame(self, image: str) -> int | None:
        """The number of the frame that stands for a clip. None for an image."""
        rows = (point.rows.get(image, {}) for curve in self.curves for point in curve.points)
        counts = [len(row["frames"]) for row in rows if "frames" in row]
        return min(_FRAME, min(counts) - 1) if counts else None

    def original(self, image: str) -> np.ndarray:
        reason = "the results do not say where their images are."
        for curve, file, wanted in self._places(image):
            reason = f"{file} is gone."
            if os.path.isfile(file):
                with contextlib.suppress(InputError, ValueError):
                    pixels, found = self._read(curve, image, file)
                    if found == wanted:
                        return pixels.permute(1, 2, 0).numpy()
                reason = f"{file} is no longer the {curve.images.noun} that was measured."
        raise Unavailable(reason)

    def _read(self, curve: Curve, image: str, file: Path) -> tuple[Any, str]:
        """The pixels, and the digest that a result would have for that file."""
        from compressai_runner.codecs.video import VideoSettings
        from compressai_runner.media.clips.reading import open_clip
        from compressai_runner.media.images.reading import read_image
        from compressai_runner.scoring.video import frame_of

        if (number := self.frame(image)) is None:
            picture = read_image(file)
            return picture.pixels, picture.digest
        if image not in self._clips or self._clips[image].path != file:
            self._clips[image] = open_clip(file, file.name)
        clip = self._clips[image]
        return frame_of(clip, VideoSettings().changed(**curve.video), number), clip.digest

    def thumbnail(self, image: str) -> str | None:
        if image not in self._thumbnails:
            with contextlib.suppress(Unavailable):
                small = Image.fromarray(self.original(image))
                small.thumbnail((THUMBNAIL, THUMBNAIL))
                self._thumbnails[image] = _data_url(small, "JPEG", quality=80)
        return self._thumbnails.get(image)

    def decoded(self, point: RatePoint, image: str) -> np.ndarray:
        import torch

        from compressai_runner.codecs.sources import open_source

        pixels = torch.from_numpy(self.original(image)).permute(2, 0, 1).contiguous()
        row, number = point.rows[image], self.frame(image)
        try:
            for codec in open_source(str(point.source), run_code=self.run_code):
                codec.check_size(pixels.shape[2], pixels.shape[1])
                if number is None:
                    recorded, (quality, found) = row, _image_by(codec, pixels)
                else:
                    video = next(c.video for c in self.curves if any(p is point for p in c.points))
                    recorded = row["frames"][number]
                    quality, found = _frame_by(codec, self._clips[image], video, number)
                if abs(quality - recorded.get("psnr-rgb", np.nan)) <= _TOLERANCE_DB:
                    return found.permute(1, 2, 0).numpy()
        except Exception as error:  # a model that fails must not cost the rest of the report
            raise Unavailable(str(error).partition("\n")[0] or type(error).__name__) from error
        raise Unavailable(f"{point.source} no longer gives the result that was measured.")

    def _places(self, image: str) -> Iterator[tuple[Curve, Path, str]]:
        for curve in self.curves:
            row, path = curve.points[0].rows.get(image), curve.images.path
            if not (row and path):
                continue
            root = Path(path)
            # An earlier release's run has only its loader's `path`, which may be a split's parent.
            if curve.runs and not os.path.isfile(root / row["name"]):
                with contextlib.suppress(InputError):
                    root = find_images(path, "infer", curve.images.split)[0]
            yield curve, root / row["name"], row["digest"]


def _image_by(codec: Any, pixels: Any) -> tuple[float, Any]:
    """The PSNR, and the decoded pixels."""
    from compressai_runner.scoring.metrics import psnr

    estimate = None if codec.writes_bytes else codec.estimate(pixels)
    found = estimate.reconstruction if estimate else codec.decode(codec.encode(pixels).data)
    return psnr(pixels, found), found


def _frame_by(codec: Any, clip: Any, video: dict[str, Any], number: int) -> tuple[float, Any]:
    from compressai_runner.scoring.video import score_clip

    codec.settings = codec.settings.changed(**video | {"frames": number + 1})
    row, found = score_clip(codec, clip, ["psnr-rgb"])
    return row["frames"][number]["psnr-rgb"], found


def crops_of(original: np.ndarray, decoded: Sequence[np.ndarray]) -> tuple[str, list[str]]:
    """The place with the most detail, in the original and in each decoded image.

    It is chosen from the original alone, so that it favours no codec.
    """
    height, width = (min(CROP, side) for side in original.shape[:2])

    def window(image: np.ndarray, top: int, left: int) -> np.ndarray:
        return image[top : top + height, left : left + width]

    def detail(corner: tuple[int, int]) -> int:
        piece = window(original, *corner).astype(np.int16)
        return sum(int(np.abs(np.diff(piece, axis=axis)).sum()) for axis in (0, 1))

    tops = range(0, original.shape[0] - height + 1, CROP // 2)
    lefts = range(0, original.shape[1] - width + 1, CROP // 2)
    top, left = max(((top, left) for top in tops for left in lefts), key=detail)
    crops = [Image.fromarray(window(image, top, left)) for image in (original, *decoded)]
    return f"{width}x{height} pixels from ({left}, {top})", [_data_url(c, "PNG") for c in crops]


def _data_url(image: Image.Image, kind: str, **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
