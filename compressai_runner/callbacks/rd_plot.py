"""Draws the run against standard codecs on the same data, and a standard set's published curves."""

from typing import Any

from compressai_runner.callbacks.base import Callback, only_warning
from compressai_runner.curves.anchors import anchors_on
from compressai_runner.curves.result import Curve
from compressai_runner.curves.result_file import Result, read_result
from compressai_runner.curves.sets import Images, recognise
from compressai_runner.data.loaders import subjects_in
from compressai_runner.scoring.references import (
    is_reference_for,
    reference_curve,
    references_for,
)
from compressai_runner.scoring.results import counted
from compressai_runner.support.files import write_json
from compressai_runner.training.resumable_loader import held_out_batches
from compressai_runner.visuals.figures import rate_distortion

# Each figure and checkpoint holds the trail of earlier inferences, so past this it is thinned.
MAX_TRAIL = 200


class RdPlot(Callback):
    """The rate-distortion figure of each inference loader.

    With `references`, JPEG and WebP (for video, x264) are measured on its images once, and kept.
    """

    def __init__(self, references: bool = True) -> None:
        super().__init__()
        self.references = references
        self.on_reset()

    def on_reset(self) -> None:
        self._history: dict[str, list[dict[str, Any]]] = {}
        self._curves: dict[tuple[str, str], Result] = {}

    def on_loader_end(self, runner: Any) -> None:
        loader = runner.loader_key
        if not (runner.is_infer_loader and runner.loggers and loader in runner.results):
            return
        result = runner.results[loader]
        means, data = result["results"], result["data"]["fingerprint"]
        points = [
            {key: values[n] for key, values in means.items()} | {"step": runner.step, "data": data}
            for n in range(len(result["points"]))
        ]
        earlier = self._history.get(loader, [])
        earlier = [p for p in earlier if p["data"] == data and p["step"] < runner.step]
        if len(steps := sorted({p["step"] for p in earlier})) > MAX_TRAIL:
            kept = {*steps[::2]}
            earlier = [p for p in earlier if p["step"] in kept]
        self._history[loader] = history = [*earlier, *points]
        # MS-SSIM costs several times more than the reference codecs themselves.
        by_ssim = getattr(runner.task, "distortion", "") == "ms-ssim" and all(means["ms-ssim-rgb"])
        metrics = ["psnr-rgb", "ms-ssim-rgb"] if by_ssim else ["psnr-rgb"]
        curves: list[Result] = []
        with only_warning("the reference curves are"):
            for codec in references_for(result) if self.references else ():
                curves.append(self._curve(runner, codec, result, metrics))
        axis = "ms-ssim-db-rgb" if by_ssim else "psnr-rgb"
        title = f"{loader}, {counted(result)}, at step {runner.step}"
        with only_warning("the rate-distortion figure is"):
            published = _published(result, axis) if self.references else {}
            figure = rate_distortion(result, history, curves, axis, title, published)
            runner.log_figure("rate_distortion", figure)

    def _curve(self, runner: Any, codec: str, result: Result, metrics: list[str]) -> Result:
        loader = runner.loader_key
        file = runner.folder and runner.folder.reference(loader, codec)
        curve = self._curves.get((loader, codec))
        if curve is None and file and file.exists():
            curve = read_result(file)
        # An earlier stage may have needed fewer metrics.
        if not (curve and is_reference_for(curve, result) and _has(curve, metrics)):
            batches = held_out_batches(loader, runner.loader, rank=0, ranks=1)
            curve = reference_curve(codec, subjects_in(batches), metrics, result)
            if not is_reference_for(curve, result):
                raise ValueError(f"'{loader}' gives other images each time it is read")
            if file:
                write_json(file, curve)
        self._curves[loader, codec] = curve
        return curve

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]


def _has(curve: Result, metrics: list[str]) -> bool:
    return all(None not in curve["results"].get(name, [None]) for name in metrics)


def _published(result: Result, metric: str) -> dict[str, Curve]:
    """The classical codecs that were not measured here, and models trained for this metric."""
    known = Images(fingerprint=result["data"]["fingerprint"], count=result["data"]["count"])
    images = recognise(known, result["images"])
    found = anchors_on(images)
    for name in [name for name in found if f"{name}-ms-ssim" in found]:
        del found[f"{name}-ms-ssim" if metric.startswith("psnr") else name]
    if video := result["protocol"].get("video"):  # otherwise, they are of other pictures
        keys = ("frames", "matrix", "colour_range")
        found = {n: c for n, c in found.items() if all(c.video.get(k) == video[k] for k in keys)}
    measured = [codec.lower() for codec in references_for(result)]
    return {n: curve for n, curve in found.items() if n not in measured and metric in curve.metrics}
