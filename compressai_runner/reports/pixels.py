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
        #: What was done to the pictures so far to make them visible, if anything.
        self.note = ""
        self._thumbnails: dict[str, str] = {}
        self._items: dict[str, tuple[Any, Any, str]] = {}

    def original(self, image: str) -> tuple[str, np.ndarray]:
        """Return an item's title and pixels, or raise `Unavailable` if its file has changed."""
        item, medium, part = self._item(image)
        return item.name + part, _visible(medium, item)

    def thumbnail(self, image: str) -> str | None:
        """Return a small JPEG of the original as a data URL, or None if it is unavailable."""
        if image not in self._thumbnails:
            with contextlib.suppress(Unavailable):
                small = Image.fromarray(self.original(image)[1])
                small.thumbnail((THUMBNAIL, THUMBNAIL))
                self._thumbnails[image] = _data_url(small, "JPEG", quality=80)
        return self._thumbnails.get(image)

    def decoded(
        self, curve: Result, point: RatePoint, image: str, bpp: float | None, metric: str
    ) -> tuple[np.ndarray, Row]:
        """Code an item again with a point's codec, and return the pixels with their scores.

        Given a `bpp`, a standard codec for images is run at the setting that comes nearest to it.
        """
        from compressai_runner.scoring.matching import matched
        from compressai_runner.scoring.metrics import METRICS
        from compressai_runner.scoring.scorer import Scorer

        item, medium = self._item(image)[0], self._excerpt(curve, image)[0]
        row, can_match = point.by_image[image], not (curve.images.clips or point.config)
        try:
            # This comes first, since it shows that the source is trusted, and is what was scored.
            pixels = self._reproduced(point, row, item, medium)
            if found := bpp and can_match and matched(str(point.source), item.pixels, bpp, medium):
                names = ["psnr-rgb", *(n for n in METRICS.chosen(None) if axis_of(n) == metric)]
                scores, pixels = Scorer([found[0]], names).score(0, item, warm_up=False)
                row = comparable(scores)
            return _visible(medium, item, pixels), row
        except Exception as error:  # a model that fails must not cost the rest of the report
            raise Unavailable(str(error).partition("\n")[0] or type(error).__name__) from error

    def _reproduced(self, point: RatePoint, row: Row, item: Any, medium: Any) -> Any:
        """Return an item as a point's codec decodes it, which must give the PSNR in its row."""
        from compressai_runner.codecs.learned.search.settings import searching
        from compressai_runner.codecs.sources import open_source
        from compressai_runner.codecs.standard.outside_video import for_clips
        from compressai_runner.scoring.scorer import Scorer

        recorded = medium.shown_scores(row).get("psnr-rgb", np.nan)
        with contextlib.redirect_stdout(io.StringIO()):  # `evaluate` has said all of that
            codecs = open_source(str(point.source), **self._options(point))
        if search := point.settings.get("search"):
            codecs = searching(codecs, **search)
        if medium.noun == "clip":
            codecs = for_clips(codecs)
        for codec in codecs:
            scorer = Scorer([codec], ["psnr-rgb"], **medium.options)
            medium.check_size(codec, item)
            scores, pixels = scorer.score(0, item, warm_up=False)
            if abs(comparable(medium.shown_scores(scores))["psnr-rgb"] - recorded) <= _TOLERANCE_DB:
                return pixels
        raise Unavailable(f"{point.source} no longer gives the result that was measured.")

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

    def _item(self, image: str) -> tuple[Any, Any, str]:
        """Open the first file that still is what was measured, and return it with its excerpt."""
        if image in self._items:
            return self._items[image]
        reason = "the results do not say where their images are."
        for curve in self.curves:
            if (row := curve.points[0].by_image.get(image)) and curve.images.path:
                try:
                    medium, part = self._excerpt(curve, image)
                    item = opened(medium, file_of(curve, row["name"]), row)
                except InputError as error:
                    reason = str(error)
                    continue
                self.note = self.note or medium.picture_note
                return self._items.setdefault(image, (item, medium, part))
        raise Unavailable(reason)


def _visible(medium: Any, item: Any, decoded: Any = None) -> np.ndarray:
    """Return an item's picture, or a decoded version of it, as an array of 8-bit RGB."""
    original = medium.show(item).pixels
    shown = medium.visible(original if decoded is None else decoded, original)
    return shown.permute(1, 2, 0).numpy()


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
