"""Turns the scores that CompressAI-Trainer has logged into results, which say that they are its."""

from collections.abc import Iterator

from compressai_runner.curves.result.image_sets import ImageSet, may_be
from compressai_runner.curves.result.measures import comparable
from compressai_runner.curves.result.result import RatePoint, Result
from compressai_runner.curves.result.sets import set_named_in
from compressai_runner.store.trainer_run import TOOL, TrainerRun

_NOTE = (
    f"Points that {TOOL} logged are its own measurement: without a file's header, and before the "
    "pixels are rounded."
)


def logged_results(run: TrainerRun) -> Iterator[Result]:
    """Yield the last epoch's point on each inference loader."""
    settings, last = run.settings, run.epochs.get(max(run.epochs, default=0), {})
    rate = "estimate" if "runner.inference.skip_compress" in settings["runner"] else "payload"
    for loader, row in last.items():
        # Its `ms-ssim-db` is a mean of decibels, which ours is not.
        scores = comparable({key: row.get(key) for key in ("bpp", "psnr", "ms-ssim")})
        if loader in settings["loaders"] and scores.get("bpp", 0) > 0 and "psnr-rgb" in scores:
            point = RatePoint(scores, (), {"logged_by": TOOL, "code": run.version})
            points = (point.of_run(run.path.absolute(), settings),)
            name, images = run.record["label"] or run.path.name, _images(run, loader)
            yield Result(
                name, str(run.path), points, images, rate, runs=(run.path,), notes=(_NOTE,)
            )


def _images(run: TrainerRun, loader: str) -> ImageSet:
    """Describe a loader's images. The set that it names counts only if it has that many."""
    meta, spec = run.meta[loader], run.settings["loaders"][loader]
    count = meta.get("num_samples") if isinstance(meta.get("num_samples"), int) else None
    images = ImageSet(count=count, path=spec.get("path"), loader=loader)
    if (name := set_named_in(str(meta.get("identifier")))) and may_be(images, name):
        return ImageSet(name, "file", count=count, loader=loader)
    return images
