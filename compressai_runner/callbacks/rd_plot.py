"""Draws the run against standard codecs on the same data, and a standard set's published curves."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from compressai_runner.callbacks.base import Callback, Runner, only_warning
from compressai_runner.config.distortion import lambda_scale
from compressai_runner.config.schema import Names
from compressai_runner.curves.anchors import anchors_on
from compressai_runner.curves.result.measures import comparable, standard_name
from compressai_runner.curves.result.protocol import differences
from compressai_runner.curves.result.result import Result, measure_in
from compressai_runner.data.loaders import items_in
from compressai_runner.media.kinds import medium_of
from compressai_runner.reports.measuring import Resources, keep_copy, measured
from compressai_runner.scoring.metrics import added_metrics
from compressai_runner.scoring.references import reference_codecs
from compressai_runner.support.errors import blaming
from compressai_runner.training.resumable_loader import held_out_batches
from compressai_runner.visuals.charts import Chart, Series, logged_figure, rate_distortion

# Each figure and checkpoint holds the trail of earlier inferences, so past this it is thinned.
MAX_TRAIL = 200
_EARLIER_CURVES = 4
_OURS = "#d62728"
_REFERENCES = ("#1f77b4", "#2ca02c", "#ff7f0e", "#17becf")
# The published curves that are drawn at once. Others wait in the legend for a click.
_SHOWN = {"vtm": "#222222", "bpg": "#999999", "elic": "#9467bd", "elic-ms-ssim": "#9467bd"}
_SHOWN |= {"x265": "#999999", "ssf2020": "#9467bd"}

References = Annotated[bool | Names, Field(union_mode="left_to_right")]


class RdPlot(Callback):
    """Logs a rate-distortion figure for each inference loader, and one for each added metric.

    Args:
        references: The standard codecs to measure on the loader's data, once, and to draw beside
            the run, as in `[jpeg, "avif:20,50,80"]`. `true` is JPEG and WebP, for video x264, and
            for other imagery JPEG 2000. `false` also leaves out the published curves. Only those
            in a list are measured in perceptual metrics too.
    """

    def __init__(self, references: References = True) -> None:
        super().__init__()
        self.references = references
        self.on_reset()

    def on_reset(self) -> None:
        self._history: dict[str, list[dict[str, Any]]] = {}
        self._curves: dict[str, Result] = {}

    def check_settings(self, runner: Runner) -> None:
        if isinstance(self.references, list):
            with blaming(key="callbacks.rd_plot.references"):
                for source in self.references:
                    reference_codecs(source)

    def on_loader_end(self, runner: Any) -> None:
        loader = runner.loader_key
        if not (runner.is_infer_loader and runner.loggers and loader in runner.results):
            return
        if (result := runner.inference_scoring.results.get(loader)) is None:
            return  # a user's own step has made the result
        logged_as = runner.superlogger.aliases.get(loader, loader)  # each set of images has its own
        history = self._extend_history(logged_as, result, runner.step)
        # MS-SSIM costs several times more than the reference codecs themselves.
        scale = lambda_scale(getattr(runner.task, "distortion", ""))
        by_ssim = scale == "ms-ssim" and result.has("ms-ssim-rgb")
        metrics = ["psnr-rgb", "ms-ssim-rgb"] if by_ssim else ["psnr-rgb"]
        metrics += added_metrics()
        # On a CPU, a network would take an hour for the usual references' many points.
        if isinstance(self.references, list):
            metrics += result.networks
        curves = self._reference_curves(runner, result, metrics)
        title = f"{logged_as}, {result.images.counted}, at step {runner.step}"
        tags = {"rate_distortion": "ms-ssim-db-rgb" if by_ssim else "psnr-rgb"}
        further = *added_metrics(), *result.networks
        tags |= {f"rate_distortion_{name}": standard_name(name) for name in further}
        for tag, metric in filter(lambda item: result.has(item[1]), tags.items()):
            with only_warning("the rate-distortion figure is"):
                published = _published(result, metric, curves) if self.references else {}
                chart = _chart(result, history, curves, published, metric)
                runner.log_figure(tag, logged_figure(chart, title))

    def _extend_history(self, loader: str, result: Result, step: int) -> list[dict[str, Any]]:
        data = result.images.fingerprint
        earlier = [
            p for p in self._history.get(loader, []) if p["data"] == data and p["step"] < step
        ]
        if len(steps := sorted({p["step"] for p in earlier})) > MAX_TRAIL:
            kept = {*steps[::2]}
            earlier = [p for p in earlier if p["step"] in kept]
        now = [{**point.scores, "step": step, "data": data} for point in result.points]
        self._history[loader] = earlier + now
        return earlier + now

    def _reference_curves(self, runner: Runner, result: Result, metrics: list[str]) -> list[Result]:
        loader, curves = runner.loader_key, []
        medium, runs = medium_of(result), (runner.folder.path,) if runner.folder else ()
        like = replace(result, runs=runs, images=replace(result.images, loader=loader))
        sources = medium.references if self.references is True else self.references

        def items() -> Iterable[Any]:
            batches = held_out_batches(loader, runner.loader, rank=0, ranks=1)
            return items_in(batches, samples=medium.samples)

        # One worker, since this process may hold a GPU and the other ranks hold the cores.
        resources = Resources(items, workers=1, device=runner.engine.device)
        for source in sources or ():
            with only_warning(f"the reference curve of {source} is"):
                if (key := repr((loader, source, metrics, result.conditions))) not in self._curves:
                    self._curves[key] = measured(source, like, metrics, resources)
                    if runner.folder:
                        keep_copy(self._curves[key], runner.folder.reference(loader, source))
                curves.append(self._curves[key])
        return curves

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = state["history"]


def _published(result: Result, metric: str, references: list[Result]) -> dict[str, Result]:
    """Choose the standard codecs not measured here, and the models trained for this metric."""
    found = anchors_on(result.images)
    for name in [name for name in found if f"{name}-ms-ssim" in found]:
        del found[f"{name}-ms-ssim" if metric.startswith("psnr") else name]
    keys = ("matrix", "colour_range")  # if these differ, so do the pictures
    return {
        name: curve
        for name, curve in found.items()
        if name not in (str(each.points[0].source).partition(":")[0] for each in references)
        and all(curve.video.get(key) == result.video.get(key) for key in keys)
        and not differences([curve, result])
        and metric in curve.metrics
        and result.has(curve.rate_key)
    }


def _chart(
    result: Result,
    history: list[dict[str, Any]],
    references: list[Result],
    published: dict[str, Result],
    metric: str,
) -> Chart:
    """Chart the run's mean at each inference so far, each image now, and the other curves."""
    rate = next((curve.rate_key for curve in published.values()), "bpp")  # UVG's have only kbit/s

    def pairs(rows: Iterable[Mapping[str, Any]]) -> list[tuple[float, float]]:
        return [(row[rate], row[metric]) for row in rows if metric in row and rate in row]

    series = [
        Series(curve.label, curve.pairs(metric, rate), colour, "circle", "solid")
        for curve, colour in zip(references, itertools.cycle(_REFERENCES))
        if metric in curve.metrics
    ]
    rows = [row for point in result.points for row in point.by_image.values() if metric in row]
    each = f"each {result.images.noun}"
    if result.rate == "estimate":
        each += " (estimate)"
    names = [row["name"] for row in rows]
    if rows:
        series.append(Series(each, pairs(rows), _OURS, "circle", None, names, faint=True))
    trail = [point for point in map(comparable, history) if metric in point]
    texts = [f"step {point['step']:.0f}" for point in trail]
    if len(result.points) == 1:
        series.append(Series(result.label, pairs(trail), _OURS, "diamond", "dot", texts))
    else:  # the curve now, and faintly those of the last inferences
        for text in list(dict.fromkeys(texts))[-_EARLIER_CURVES - 1 : -1]:
            then = pairs(point for point, at in zip(trail, texts, strict=True) if at == text)
            series.append(Series(f"at {text}", then, _OURS, None, "dot", faint=True))
        levels = [f"level {p.settings.get('level', n)}" for n, p in enumerate(result.points)]
        now = pairs(point.means for point in result.points)
        series.append(Series(result.label, now, _OURS, "diamond", "solid", levels))
    for name, curve in published.items():
        colour, points = _SHOWN.get(name), curve.pairs(metric)
        series.append(Series(curve.label, points, colour, None, "dash", hidden=not colour))
    reached = (row[rate] for row in rows or [point.means for point in result.points])
    right = max(medium_of(result).usual_bpp, 1.3 * max(reached))
    return rate_distortion(series, measure_in([result], metric), rate, right)
