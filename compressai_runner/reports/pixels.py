"""Finds a result's images and codecs again, and cuts pictures for the page.

Torch is imported only once there is an image to read.
"""

import base64
import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from compressai_runner.config.components import TASKS
from compressai_runner.curves.result.measures import axis_of, comparable
from compressai_runner.curves.result.result import RatePoint, Result, Row
from compressai_runner.reports.measuring import file_of, opened
from compressai_runner.support.errors import InputError, UntrustedCode

CROP = 128
THUMBNAIL = 360
# A crop's codec must reproduce the recorded PSNR, within what another machine's rounding changes.
_TOLERANCE_DB = 0.05


class Unavailable(Exception):
    """Raised when a picture cannot be shown. Its message says why."""


class Pixels:
    """Loads images as arrays of (height, width, 3), by their keys in a rate point's `by_image`."""

    def __init__(self, curves: Sequence[Result], run_code: bool) -> None:
        self.run_code = run_code
        self.curves = curves
        self._thumbnails: dict[str, str] = {}
        self._items: dict[str, tuple[Result, Any]] = {}

    def title(self, image: str) -> str:
        """Return an item's name, and which part of it is shown."""
        curve, item = self._item(image)
        return item.name + self._excerpt(curve, image)[1]

    def original(self, image: str) -> np.ndarray:
        """Return an item's pixels, or raise `Unavailable` if its file is gone or has changed."""
        curve, item = self._item(image)
        return _visible(self._excerpt(curve, image)[0], item)

    def note(self) -> str:
        """Say what was done to the pictures so far to make them visible, if anything."""
        notes = [self._excerpt(c, image)[0].picture_note for image, (c, _) in self._items.items()]
        return f"{notes[0]} of each original, in all pictures." if any(notes) else ""

    def thumbnail(self, image: str) -> str | None:
        """Return a small JPEG of the original as a data URL, or None if it is unavailable."""
        if image not in self._thumbnails:
            with contextlib.suppress(Unavailable):
                small = Image.fromarray(self.original(image))
                small.thumbnail((THUMBNAIL, THUMBNAIL))
                self._thumbnails[image] = _data_url(small, "JPEG", quality=80)
        return self._thumbnails.get(image)

    def decoded(self, curve: Result, point: RatePoint, image: str) -> np.ndarray:
        """Code an item again with a point's codec, which must give the PSNR that was recorded."""
        from compressai_runner.codecs.sources import open_source
        from compressai_runner.scoring.scorer import Scorer

        item, medium = self._item(image)[1], self._excerpt(curve, image)[0]
        try:
            recorded = medium.shown_scores(point.by_image[image]).get("psnr-rgb", np.nan)
            with contextlib.redirect_stdout(io.StringIO()):  # `evaluate` has said all of that
                codecs = open_source(str(point.source), **self._options(point))
            for codec in codecs:
                scorer = Scorer([codec], ["psnr-rgb"], **medium.options)
                medium.check_size(codec, item)
                row, found = scorer.score(0, item, warm_up=False)
                if (
                    abs(comparable(medium.shown_scores(row))["psnr-rgb"] - recorded)
                    <= _TOLERANCE_DB
                ):
                    return _visible(medium, item, found)
        except Exception as error:  # a model that fails must not cost the rest of the report
            raise Unavailable(str(error).partition("\n")[0] or type(error).__name__) from error
        raise Unavailable(f"{point.source} no longer gives the result that was measured.")

    def matched(
        self, curve: Result, point: RatePoint, image: str, bpp: float, metric: str
    ) -> tuple[np.ndarray, Row] | None:
        """Code an image with a point's standard codec, at the setting that comes nearest to a rate.

        Returns the pixels and their scores, or None if the codec has no such setting.
        """
        from compressai_runner.scoring.matching import matched
        from compressai_runner.scoring.metrics import METRICS
        from compressai_runner.scoring.scorer import Scorer

        if curve.images.clips or point.config:
            return None
        item, medium = self._item(image)[1], self._excerpt(curve, image)[0]
        try:
            self._options(point)
            if not (found := matched(str(point.source), item.pixels, bpp, medium)):
                return None
            names = ["psnr-rgb", *(name for name in METRICS if axis_of(name) == metric)]
            row, pixels = Scorer([found[0]], names).score(0, item, warm_up=False)
        except Exception as error:
            raise Unavailable(str(error).partition("\n")[0] or type(error).__name__) from error
        return _visible(medium, item, pixels), comparable(row)

    def _options(self, point: RatePoint) -> dict[str, Any]:
        """Return the options that a point's source was opened with. Some may name code."""
        from compressai_runner.codecs.standard.registry import runs_programs

        if not self.run_code and runs_programs(str(point.source)):
            raise UntrustedCode(f"{point.source} runs a program. If you trust it, add --run-code.")
        given = point.settings.get("options", {})
        kind = given.get("task", {}).get("type", "image")
        if not self.run_code and ("model" in given or not TASKS.is_built_in(kind)):
            raise InputError(f"{point.source} needs code to load. If you trust it, add --run-code.")
        known = {key: given.get(key) for key in ("model", "task", "weights_key", "weights_skip")}
        return known | {"run_code": self.run_code, "edited_code": bool(given.get("edited_code"))}

    def _excerpt(self, curve: Result, image: str) -> tuple[Any, str]:
        from compressai_runner.media.kinds import medium_of

        rows = [point.by_image.get(image, {}) for each in self.curves for point in each.points]
        return medium_of(curve).excerpt(rows)

    def _item(self, image: str) -> tuple[Result, Any]:
        """Open the first file that still is what was measured, and return it with its curve."""
        reason = "the results do not say where their images are."
        for curve in self.curves if image not in self._items else ():
            if not ((row := curve.points[0].by_image.get(image)) and curve.images.path):
                continue
            try:
                medium = self._excerpt(curve, image)[0]
                self._items[image] = curve, opened(medium, file_of(curve, row["name"]), row)
                break
            except InputError as error:
                reason = str(error)
        if image not in self._items:
            raise Unavailable(reason)
        return self._items[image]


def _visible(medium: Any, item: Any, decoded: Any = None) -> np.ndarray:
    """Return an item's picture, or a decoded version of it, as an array of 8-bit RGB."""
    original = medium.show(item).pixels
    return (
        medium.visible(original if decoded is None else decoded, original).permute(1, 2, 0).numpy()
    )


def crops_of(original: np.ndarray, decoded: Sequence[np.ndarray]) -> tuple[str, list[str]]:
    """Cut the most detailed region out of the original and each decoded image.

    Returns the region in words, and the crops as data URLs. The region is chosen from the original
    alone, so that it favours no codec.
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
